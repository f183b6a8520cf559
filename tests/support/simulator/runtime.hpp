/* What the other stand-ins need of the CUDA runtime's. */
#pragma once

#include <cuda_runtime_api.h>
#include <functional>

namespace sim {

int current_device();
/* Dies unless the stream belongs to the current device. */
void require_current(cudaStream_t stream, const char *call);

/* Stands for <<< >>>. As there, cudaGetLastError tells whether it failed. */
void launch(unsigned blocks, unsigned threads, size_t shared_bytes, cudaStream_t stream,
            std::function<void()> kernel);

} // namespace sim
