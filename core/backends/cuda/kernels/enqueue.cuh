/* This is the only launch syntax in the back end. The simulator of the tests replaces this file, and
 * instructions.cuh. */
#pragma once

#include <cuda_runtime_api.h>

namespace lk {

template <typename... Parameters, typename... Arguments>
void enqueue(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared_bytes,
             cudaStream_t stream, const Arguments &...arguments) {
  /* A kernel must ask for more than 48 KiB. If that fails, so does the launch. */
  if (shared_bytes > 0)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes);
  kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
}

} // namespace lk
