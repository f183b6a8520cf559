/* Found before the back end's file of this name. It queues a closure over copies of the arguments. */
#pragma once

#include "coverage.hpp"
#include "runtime.hpp"

namespace lk {

template <typename... Parameters, typename... Arguments>
void enqueue(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared_bytes,
             cudaStream_t stream, const Arguments &...arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "too many bytes of arguments for a kernel");
  sim::launch(blocks, threads, shared_bytes, stream, [=] {
    if (blockIdx.x == 0 && threadIdx.x == 0) sim::note_kernel_ran((const void *)kernel);
    kernel(arguments...);
  });
}

} // namespace lk
