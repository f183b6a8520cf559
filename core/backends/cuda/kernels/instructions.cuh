/* These are the PTX instructions behind attention. The simulator replaces this file with its reading of
 * NVIDIA's manual, so only the first-use check can tell that the two agree. Before sm_80 they do nothing,
 * which that check reports too. */
#pragma once

#include <stdint.h>

#if __CUDA_ARCH__ >= 800
#define LK_PTX(...) asm volatile(__VA_ARGS__)
#else
#define LK_PTX(...)
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LK_HAS_WARPGROUPS true
#define LK_HOPPER_PTX(...) asm volatile(__VA_ARGS__)
#else
#define LK_HAS_WARPGROUPS false
#define LK_HOPPER_PTX(...)
#endif

namespace lk {

__device__ inline uint32_t shared_address(const void *at) { return (uint32_t)__cvta_generic_to_shared(at); }

/* The whole warp computes c[16, 8] += a[16, 16] b[16, 8], with a and b in bfloat16. fragments.cuh has the
 * layouts. */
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

/* Closes a batch of this thread's copies, which may be empty. */
__device__ inline void commit_copies() { LK_PTX("cp.async.commit_group;" : : : "memory"); }

/* Waits for all but the latest `pending` batches. Warpgroup products read shared memory through another path
 * than threads do, and the fence makes the copies visible there. */
template <int pending> __device__ inline void finish_copies() {
  LK_PTX("cp.async.wait_group %0;" : : "n"(pending) : "memory");
  LK_HOPPER_PTX("fence.proxy.async.shared::cta;" : : : "memory");
}

/* A warpgroup is four neighbouring warps. On Hopper it can start products that run while it goes on. */
__device__ constexpr bool has_warpgroups() { return LK_HAS_WARPGROUPS; }

/* The whole warpgroup calls these two around each batch of products. */
__device__ inline void begin_products() { LK_HOPPER_PTX("wgmma.fence.sync.aligned;" : : : "memory"); }
__device__ inline void commit_products() { LK_HOPPER_PTX("wgmma.commit_group.sync.aligned;" : : : "memory"); }

/* Waits for all but the latest `pending` batches. */
template <int pending> __device__ inline void wait_for_products() {
  LK_HOPPER_PTX("wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory");
}

/* Keeps the compiler from moving the use of a product's result across a wait. */
__device__ inline void pin(float &value) { LK_HOPPER_PTX("" : "+f"(value) : : "memory"); }

#define LK_CELLS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define LK_CELLS_16(i) LK_CELLS_8(i), LK_CELLS_8((i) + 1)
#define LK_CELLS_32(i) LK_CELLS_16(i), LK_CELLS_16((i) + 2)
#define LK_GROUP_PRODUCT(shape, cells, a_and_b, adds_at, transposed_at, ...)                               \
  LK_HOPPER_PTX("{ .reg .pred adds; setp.ne.b32 adds, " adds_at ", 0; wgmma.mma_async.sync.aligned." shape \
                ".f32.bf16.bf16 {" cells "}, " a_and_b ", adds, 1, 1, " transposed_at "; }"                \
                : __VA_ARGS__                                                                              \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"((int)adds),             \
                  "n"((int)transposed))

/* The whole warpgroup starts c[64, columns] = a[64, 16] b[16, columns], plus c if it `adds`. Each warp holds
 * 16 rows of a and c, as for multiply_add. `b` is a corner of a Tile's panel, whose rows are the columns of b
 * unless `transposed`. */
template <int columns, bool transposed>
__device__ __forceinline__ void start_group_product(float (*c)[4], const uint32_t (&a)[4], const uint16_t *b,
                                                    bool adds) {
  /* In units of 16 bytes: the address, and twice the distance between groups of 8 rows. Then the swizzle. */
  [[maybe_unused]] uint64_t descriptor =
      shared_address(b) >> 4 | UINT64_C(64) << 16 | UINT64_C(64) << 32 | UINT64_C(1) << 62;
  if constexpr (columns == 16) {
    LK_GROUP_PRODUCT("m64n16k16", "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12", "%13", "%14",
                     LK_CELLS_16(0));
  } else if constexpr (columns == 32) {
    LK_GROUP_PRODUCT("m64n32k16", "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15",
                     "{%16, %17, %18, %19}, %20", "%21", "%22", LK_CELLS_32(0));
  } else {
    static_assert(columns == 64);
    LK_GROUP_PRODUCT("m64n64k16",
                     "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
                     "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31",
                     "{%32, %33, %34, %35}, %36", "%37", "%38", LK_CELLS_32(0), LK_CELLS_32(4));
  }
}

/* Returns the shared memory that a launch asked for. */
__device__ inline void *requested_memory() {
  extern __shared__ __align__(1024) char requested[];
  return requested;
}

/* Computes exp2 in one instruction, good to 22 bits. */
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

} // namespace lk
