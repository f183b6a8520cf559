/* Times gemm.c beside dnnl_sgemm on one core: build/bench/products [SECONDS for each product].
 * They take turns, so that a change in the core's speed touches both. */
#include "backends/cpu/gemm.h"
#include "base/threads.h"

#include <dnnl.h>
#include <stdio.h>
#include <stdlib.h>

enum { TURNS = 15, MOST_ELEMENTS = 2048 * 2048 };

typedef struct product {
  const char *name;
  int64_t m, n, k;
  bool a_transposed, b_transposed;
} product;

static const product products[] = {
    {"a layer's output", 1024, 1024, 256, false, true},
    {"its input's gradient", 1024, 256, 1024, false, false},
    {"its weight's gradient", 1024, 256, 1024, true, false},
    {"a small layer", 32, 64, 64, false, true},
    {"a small batch", 16, 2048, 2048, false, true},
    {"its weight's gradient", 2048, 2048, 16, true, false},
};

static _Alignas(64) float a[MOST_ELEMENTS], b[MOST_ELEMENTS], results[2][MOST_ELEMENTS];

static bool by_lockstep(const lk_matmul_arguments *p) { return lk_gemm(p, p->n); }

static bool by_onednn(const lk_matmul_arguments *p) {
  return dnnl_sgemm(p->a.transposed ? 'T' : 'N', p->b.transposed ? 'T' : 'N', p->m, p->n, p->k, 1, p->a.data,
                    p->a.leading, p->b.data, p->b.leading, 0, p->c, p->n) == dnnl_success;
}

static double gigaflops(bool (*multiply)(const lk_matmul_arguments *), const lk_matmul_arguments *p,
                        double seconds) {
  double started = lk_clock_now(), elapsed = 0, done = 0;
  do {
    if (!multiply(p)) return 0;
    done += 2e-9 * (double)(p->m * p->n * p->k);
    elapsed = lk_clock_now() - started;
  } while (elapsed < seconds);
  return done / elapsed;
}

static int slowest_first(const void *x, const void *y) {
  return (*(const double *)x > *(const double *)y) - (*(const double *)x < *(const double *)y);
}

static bool print_row(const product *row, double seconds) {
  lk_matmul_arguments p = {1, row->m, row->n, row->k};
  p.a = (lk_matrix){a, row->a_transposed ? p.m : p.k, 0, row->a_transposed};
  p.b = (lk_matrix){b, row->b_transposed ? p.k : p.n, 0, row->b_transposed};
  double rates[2][TURNS];
  int turns = seconds > 0 ? TURNS : 1;
  for (int turn = 0; turn < turns; turn++) {
    for (int side = 0; side < 2; side++) {
      p.c = results[side];
      rates[side][turn] = gigaflops(side == 0 ? by_lockstep : by_onednn, &p, seconds / (2 * TURNS));
    }
  }
  for (int side = 0; side < 2; side++) qsort(rates[side], (size_t)turns, sizeof(double), slowest_first);
  printf("| %s | %ld × %ld × %ld | %.0f / %.0f |\n", row->name, p.m, p.n, p.k, rates[0][turns / 2],
         rates[1][turns / 2]);
  for (int64_t i = 0; i < p.m * p.n; i++) {
    if (results[0][i] != results[1][i]) return false;
  }
  return true;
}

static int fail(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  return 1;
}

int main(int count, char **words) {
  double seconds = count > 1 ? strtod(words[1], NULL) : 1;
  if (lk_gemm_best_set() == LK_GEMM_UNUSABLE) return fail("Lockstep's kernel needs AVX2");
  if (lk_thread_count_set(1) != LK_OK) return fail(lk_error_message());
  /* Small whole numbers, so that both sides must be exact. */
  for (int i = 0; i < MOST_ELEMENTS; i++) {
    a[i] = (float)(i % 7 - 3);
    b[i] = (float)(i % 5 - 2);
  }
  printf("| Product | m × n × k | %s |\n|---|---|--:|\n",
         lk_gemm_best_set() == LK_GEMM_AVX512 ? "AVX-512" : "AVX2");
  for (size_t i = 0; i < sizeof products / sizeof *products; i++) {
    if (!print_row(&products[i], seconds)) return fail("the two results differ");
  }
  return 0;
}
