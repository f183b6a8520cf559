/* Records which kernels have run, in the folder that LOCKSTEP_SIM_COVERAGE names. Its file `all` lists every
 * kernel of the plug-in, and each process adds those that it runs to `ran`. A line is an address in the
 * plug-in, which addr2line turns into a name. */
#pragma once

namespace sim {

void note_kernel_ran(const void *kernel);

} // namespace sim
