/* This follows goto's scheme. A block of b is copied into panels of 16 columns, and stays in the second-level
 * cache. Six rows of a stay in the first while they meet the panels, and their sums stay in registers. */
#include "backends/cpu/gemm.h"

#include "backends/cpu/cpu.h"

#ifdef __x86_64__

#include "backends/cpu/gemm_kernel.h"

#include <dnnl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
  DEPTH = 256,        /* of a block */
  B_BLOCK = 64 << 10, /* elements */
  A_ROWS = 96,        /* of a transposed a, copied at a time */
};

static strided strided_of(const lk_matrix *matrix) {
  return matrix->transposed ? (strided){matrix->data, 1, matrix->leading}
                            : (strided){matrix->data, matrix->leading, 1};
}

/* Packing */

/* This is too large for a stack, and so for thread-local storage, which is cut from each new thread's
 * stack. */
typedef struct scratch {
  _Alignas(64) float panels[B_BLOCK];
  _Alignas(64) float strips[A_ROWS / ROWS * DEPTH * VECTOR];
} scratch;

static pthread_key_t scratch_key;
static bool has_scratch_key;

static void make_scratch_key(void) { has_scratch_key = pthread_key_create(&scratch_key, free) == 0; }

static scratch *own_scratch(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_scratch_key);
  if (!has_scratch_key) return NULL;
  scratch *own = pthread_getspecific(scratch_key);
  if (own) return own;
  own = aligned_alloc(_Alignof(scratch), sizeof *own);
  if (own && pthread_setspecific(scratch_key, own) == 0) return own;
  free(own);
  return NULL;
}

/* Turns 4 elements of each of 8 columns into 4 rows of half a panel. */
AVX2 static INLINE void transpose_piece(float *to, const float *column, int64_t across) {
  __m256 pairs[4];
  UNROLLED for (int j = 0; j < 4; j++) pairs[j] =
      _mm256_loadu2_m128(column + (j + 4) * across, column + j * across);
  __m256 low[] = {_mm256_unpacklo_ps(pairs[0], pairs[1]), _mm256_unpacklo_ps(pairs[2], pairs[3])};
  __m256 high[] = {_mm256_unpackhi_ps(pairs[0], pairs[1]), _mm256_unpackhi_ps(pairs[2], pairs[3])};
  _mm256_store_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
  _mm256_store_ps(to + COLUMNS, _mm256_shuffle_ps(low[0], low[1], 0xee));
  _mm256_store_ps(to + 2L * COLUMNS, _mm256_shuffle_ps(high[0], high[1], 0x44));
  _mm256_store_ps(to + 3L * COLUMNS, _mm256_shuffle_ps(high[0], high[1], 0xee));
}

/* Packs rows [first, depth) of one panel, with zeros after `width`. */
AVX2 static void pack_edge(float *panel, strided b, int64_t first, int64_t depth, int64_t width) {
  memset(panel + first * COLUMNS, 0, (size_t)(depth - first) * COLUMNS * sizeof *panel);
  for (int64_t j = 0; j < width; j++) {
    for (int64_t k = first; k < depth; k++) panel[k * COLUMNS + j] = *from(b, k, j).data;
  }
}

/* Either way b is read in the order in which it lies, since it may come from main memory. */
AVX2 static void pack_b(float *panels, strided b, int64_t depth, int64_t width) {
  int64_t whole = width - width % COLUMNS, packed = b.across == 1 ? depth : depth - depth % 4;
  if (b.across == 1) {
    for (int64_t top = 0; top < depth; top += VECTOR) {
      for (int64_t j = 0; j < whole; j += COLUMNS) {
        for (int64_t k = top; k < LK_MIN(top + VECTOR, depth); k++) {
          __builtin_prefetch(from(b, k + VECTOR, j).data, 0, 2);
          memcpy(panels + j * depth + k * COLUMNS, from(b, k, j).data, COLUMNS * sizeof *panels);
        }
      }
    }
  } else {
    for (int64_t j = 0; j < whole; j += VECTOR) {
      float *half = panels + (j - j % COLUMNS) * depth + j % COLUMNS;
      for (int64_t k = 0; k < packed; k += 4)
        transpose_piece(half + k * COLUMNS, from(b, k, j).data, b.across);
    }
  }
  for (int64_t j = 0; j < whole && packed < depth; j += COLUMNS)
    pack_edge(panels + j * depth, from(b, 0, j), packed, depth, COLUMNS);
  if (whole < width) pack_edge(panels + whole * depth, from(b, 0, whole), 0, depth, width - whole);
}

/* Too few rows would leave the multipliers waiting for each other, so the last two strips share them. */
static int strip_rows(int64_t left) {
  return left == ROWS + 1 || left == ROWS + 2 ? 4 : (int)LK_MIN(left, ROWS);
}

/* Each strip of a transposed a becomes [depth, VECTOR], of which only its own rows are used. */
AVX2 static void pack_a(float *strips, strided a, int64_t height, int64_t depth) {
  enum { BATCH = 8 }; /* of its columns, which may all want the same few ways of the cache */
  __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  for (int64_t left = 0; left < depth; left += BATCH) {
    float *to = strips + left * VECTOR;
    for (int64_t i = 0; i < height; i += strip_rows(height - i), to += depth * VECTOR) {
      __m256i inside = _mm256_cmpgt_epi32(_mm256_set1_epi32((int)(height - i)), lanes);
      const float *column = a.data + left * a.across + i;
      for (int64_t k = BATCH; k < 2L * BATCH && i % (2L * ROWS) == 0; k++)
        __builtin_prefetch(column + k * a.across, 0, 2);
      UNROLLED for (int64_t k = 0; k < BATCH; k++, column += a.across) {
        if (left + k == depth) break;
        _mm256_store_ps(to + k * VECTOR, _mm256_maskload_ps(column, inside));
      }
    }
  }
}

/* Multiplying */

static void multiply_block(const block *at, strided a, int64_t m, float *strips) {
  const lk_gemm_kernel *kernel = lk_gemm_best_set() == LK_GEMM_AVX512 ? &lk_gemm_avx512 : &lk_gemm_avx2;
  for (int64_t top = 0; top < m; top += A_ROWS) {
    int64_t height = LK_MIN(A_ROWS, m - top);
    const float *strip = strips;
    if (a.across != 1) pack_a(strips, from(a, top, 0), height, at->depth);
    for (int64_t i = 0; i < height; i += strip_rows(height - i), strip += at->depth * VECTOR) {
      if (a.across == 1)
        kernel->in_place(at, from(a, top + i, 0), top + i, strip_rows(height - i));
      else
        kernel->packed(at, strip, top + i, strip_rows(height - i));
    }
  }
}

/* Returns the length of equal pieces, none longer than `most`. */
static int64_t even_share(int64_t length, int64_t most, int64_t unit) {
  int64_t pieces = LK_CEIL_DIV(length, most - most % unit);
  return LK_CEIL_DIV(length, pieces * unit) * unit;
}

static bool multiply_part(const lk_matmul_arguments *p, int64_t c_leading, int64_t top, int64_t m,
                          int64_t left, int64_t n) {
  scratch *own = own_scratch();
  if (!own) return false;
  float *panels = own->panels;
  strided a = strided_of(&p->a), b = strided_of(&p->b);
  int64_t depth = even_share(p->k, DEPTH, 4), width = even_share(n, B_BLOCK / depth, COLUMNS);
  for (int64_t j = left; j < left + n; j += width) {
    for (int64_t k = 0; k < p->k; k += depth) {
      float *c = (float *)p->c + top * c_leading + j;
      block at = {panels, LK_MIN(depth, p->k - k), LK_MIN(width, left + n - j), c, c_leading, c, c_leading};
      if (k == 0 && !p->accumulate) {
        at.addend = p->bias ? (const float *)p->bias + j : NULL;
        at.addend_down = 0;
      }
      pack_b(panels, from(b, k, j), at.depth, at.width);
      multiply_block(&at, from(a, top, k), m, own->strips);
    }
  }
  return true;
}

/* Threads */

typedef struct grid {
  const lk_matmul_arguments *product;
  int64_t c_leading;
  int64_t columns; /* of parts */
  int64_t height, width;
  _Atomic bool *failed;
} grid;

static void multiply_parts(const void *context, int64_t first, int64_t end) {
  const grid *parts = context;
  const lk_matmul_arguments *p = parts->product;
  for (int64_t part = first; part < end; part++) {
    int64_t top = part / parts->columns * parts->height, left = part % parts->columns * parts->width;
    int64_t m = LK_MIN(parts->height, p->m - top), n = LK_MIN(parts->width, p->n - left);
    if (m > 0 && n > 0 && !multiply_part(p, parts->c_leading, top, m, left, n)) *parts->failed = true;
  }
}

/* Each thread packs for itself, which costs least when its part is nearest to a square. */
bool lk_gemm(const lk_matmul_arguments *product, int64_t c_leading) {
  _Atomic bool failed = false;
  int64_t m = product->m, n = product->n, cost = m * n * LK_CEIL_DIV(LK_MIN(product->k, 1024), 16);
  int64_t threads = lk_cpu_threads_for(cost);
  grid best = {product, c_leading, 1, m, n, &failed};
  for (int64_t columns = 1; columns <= threads && threads > 1; columns++) {
    if (threads % columns) continue;
    grid other = {product,
                  c_leading,
                  columns,
                  LK_CEIL_DIV(m, threads / columns),
                  LK_CEIL_DIV(n, columns * COLUMNS) * COLUMNS,
                  &failed};
    if (columns == 1 || other.height + other.width < best.height + best.width) best = other;
  }
  lk_cpu_parallel(threads, cost, multiply_parts, &best);
  return !failed;
}

/* Asking oneDNN lets its DNNL_MAX_CPU_ISA choose for both. A set has the bits of the lesser ones. */
lk_gemm_set lk_gemm_best_set(void) {
  static _Atomic dnnl_cpu_isa_t known;
  if (!known) known = dnnl_get_effective_cpu_isa();
  if ((known & dnnl_cpu_isa_avx512_core) == dnnl_cpu_isa_avx512_core) return LK_GEMM_AVX512;
  return (known & dnnl_cpu_isa_avx2) == dnnl_cpu_isa_avx2 ? LK_GEMM_AVX2 : LK_GEMM_UNUSABLE;
}

#else

lk_gemm_set lk_gemm_best_set(void) { return LK_GEMM_UNUSABLE; }

bool lk_gemm(const lk_matmul_arguments *product, int64_t c_leading) {
  (void)product, (void)c_leading;
  return false;
}

#endif
