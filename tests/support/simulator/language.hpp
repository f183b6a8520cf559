/* The part of CUDA C++ that the kernels use, for a host compiler. It is included before each .cu file. */
#pragma once

#include "grid.hpp"

#include <cuda_runtime_api.h>
#include <math.h>
#include <memory> /* before __noinline__ is a macro, since libstdc++ spells an attribute so */
#include <utility>

#undef __global__
#undef __device__
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __launch_bounds__(...)
/* This makes the compiler list every kernel, and each instantiation of a template, for coverage.cpp. */
#define __global__ __attribute__((patchable_function_entry(1)))
#define __device__
#define __shared__ static thread_local
#define __grid_constant__
#define __noinline__ __attribute__((noinline))

inline void __syncthreads() { sim::block_barrier(); }
inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int distance) {
  return sim::warp_shuffle_xor(mask, value, (unsigned)distance);
}

/* One thread runs at a time, so these need nothing more. */
inline void __threadfence_system() {}
template <typename T> T atomicExch(T *at, T value) { return std::exchange(*at, value); }
template <typename T> T atomicAdd(T *at, T value) { return std::exchange(*at, *at + value); }
