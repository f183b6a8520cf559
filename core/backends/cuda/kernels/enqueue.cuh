/* The only launch syntax in the back end. The simulator of the tests replaces this file, and
 * instructions.cuh. */
#pragma once

#include <cuda_runtime_api.h>

namespace lk {

template <typename... Parameters, typename... Arguments>
void enqueue(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, cudaStream_t stream,
             const Arguments &...arguments) {
  kernel<<<blocks, threads, 0, stream>>>(arguments...);
}

} // namespace lk
