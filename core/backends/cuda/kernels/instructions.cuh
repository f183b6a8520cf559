/* The PTX instructions behind attention. The simulator replaces this file with its reading of NVIDIA's
 * manual, so only the first-use check can tell that the two agree. Before sm_80 they do nothing, which that
 * check reports too. */
#pragma once

#include <stdint.h>

#if __CUDA_ARCH__ >= 800
#define LK_PTX(...) asm volatile(__VA_ARGS__)
#else
#define LK_PTX(...)
#endif

namespace lk {

__device__ inline uint32_t shared_address(const void *at) { return (uint32_t)__cvta_generic_to_shared(at); }

/* The whole warp: c[16, 8] += a[16, 16] b[16, 8], with a and b in bfloat16. fragments.cuh has the layouts. */
__device__ inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  LK_PTX("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
         "{%0, %1, %2, %3};"
         : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* The whole warp reads four 8 x 8 matrices from shared memory. Thread i names row i % 8 of matrix i / 8, and
 * gets pair i % 4 of row i / 4 of each, or of each one's transpose. */
__device__ inline void load_matrices(uint32_t (&out)[4], const uint16_t *row) {
  LK_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
         : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
         : "r"(shared_address(row))
         : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&out)[4], const uint16_t *row) {
  LK_PTX("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
         : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
         : "r"(shared_address(row))
         : "memory");
}

/* Starts to copy 16 bytes to shared memory or, unless `present`, to zero them. */
__device__ inline void start_copy(void *shared, const void *global, bool present) {
  LK_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;"
         :
         : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0)
         : "memory");
}

/* Waits for this thread's copies. */
__device__ inline void finish_copies() { LK_PTX("cp.async.wait_all;" : : : "memory"); }

/* exp2 in one instruction, good to 22 bits. */
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

} // namespace lk
