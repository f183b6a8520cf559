/* In the counting mode no work runs, and device memory is never touched. Each launch, and each call of
 * cudaMalloc and cudaFree, on rank 0 appends a line "NAME BYTES" to the file that LOCKSTEP_SIM_COUNT names.
 */
#pragma once

#include <cstdint>
#include <functional>

namespace sim::counting {

bool is_on();

/* Writes a line at once. */
void note(const char *name, int64_t bytes);

/* While one of these lives, whatever is queued bears its name, and the first such launch carries all its
 * bytes. One that lives inside another, as a copy does inside the kernel "copy", has no effect. */
class Label {
public:
  Label(const char *name, int64_t bytes);
  ~Label();
  Label(const Label &) = delete;

private:
  bool is_outermost;
};

/* Returns what is queued in place of a launch. It writes the line, so each replay of a graph writes it again.
 */
std::function<void()> stand_in();

} // namespace sim::counting
