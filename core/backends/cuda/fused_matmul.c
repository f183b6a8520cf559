/* This file offers cuBLASLt the products that have an epilogue or a float32 result. Each form has a
 * self-check of its own, so that a card which lacks one keeps the others. */
#include "backends/cuda/fallback.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/self_check.h"
#include "kernels/formulas/support.h"
#include "tensor/copy.h"

#include <math.h>

enum { GELU, GELU_WITH_BIAS, GELU_SLOPE, ROW_SUMS, WIDE, WIDE_ROW_SUMS };

/* The sizes differ, so that one taken for another shows. */
enum { M = 24, N = 16, K = 40 };

/* Each form is tried with the layout in which a linear layer uses it. */
static const lk_fused_matmul_arguments trials[] = {
    [GELU] = {{1, M, N, K, {.leading = K}, {.leading = K, .transposed = true}}, .epilogue = LK_EPILOGUE_GELU},
    [GELU_WITH_BIAS] = {{1, M, N, K, {.leading = K}, {.leading = K, .transposed = true}},
                        .epilogue = LK_EPILOGUE_GELU},
    [GELU_SLOPE] = {{1, M, N, K, {.leading = K}, {.leading = N}}, .epilogue = LK_EPILOGUE_GELU_SLOPE},
    [ROW_SUMS] = {{1, M, N, K, {.leading = M, .transposed = true}, {.leading = N}, .accumulate = true},
                  .epilogue = LK_EPILOGUE_ROW_SUMS},
    [WIDE] = {{1, M, N, K, {.leading = M, .transposed = true}, {.leading = N}, .accumulate = true},
              .is_wide = true},
    [WIDE_ROW_SUMS] = {{1, M, N, K, {.leading = M, .transposed = true}, {.leading = N}, .accumulate = true},
                       .epilogue = LK_EPILOGUE_ROW_SUMS,
                       .is_wide = true}};

static int form_of(const lk_fused_matmul_arguments *p) {
  switch (p->epilogue) {
  case LK_EPILOGUE_GELU: return p->product.bias ? GELU_WITH_BIAS : GELU;
  case LK_EPILOGUE_GELU_SLOPE: return GELU_SLOPE;
  case LK_EPILOGUE_ROW_SUMS: return p->is_wide ? WIDE_ROW_SUMS : ROW_SUMS;
  default: return WIDE;
  }
}

typedef double T;

static double gelu(double x) { return x * LK_GELU_GATE(x); }

static double gelu_slope(double x) {
  const double step = 1e-5;
  return (gelu(x + step) - gelu(x - step)) / (2 * step);
}

static double element(lk_matrix x, int i, int j) {
  return ((const float *)x.data)[x.transposed ? j * x.leading + i : i * x.leading + j];
}

/* Follows the kernel's contract on the host, where every array is float32. */
static void run_plain(const lk_fused_matmul_arguments *fused) {
  const lk_matmul_arguments *p = &fused->product;
  float *c = p->c, *side = fused->side;
  for (int at = 0; at < M * N; at++) {
    int i = at / N, j = at % N;
    double value = p->bias ? ((const float *)p->bias)[j] : p->accumulate ? c[at] : 0, row_sum = 0;
    for (int k = 0; k < K; k++) {
      value += element(p->a, i, k) * element(p->b, k, j);
      row_sum += element(p->a, i, k);
    }
    if (fused->epilogue == LK_EPILOGUE_ROW_SUMS) side[i] = (float)row_sum;
    if (fused->epilogue == LK_EPILOGUE_GELU) side[at] = (float)value;
    if (fused->epilogue == LK_EPILOGUE_GELU_SLOPE) value *= gelu_slope(side[at]);
    c[at] = (float)(fused->epilogue == LK_EPILOGUE_GELU ? gelu(value) : value);
  }
}

enum { A, B, BIAS, C, SIDE, ARRAY_COUNT };

static lk_fused_matmul_arguments trial_on(int form, lk_tensor *const *arrays) {
  lk_fused_matmul_arguments p = trials[form];
  p.product.a.data = lk_tensor_data(arrays[A]);
  p.product.b.data = lk_tensor_data(arrays[B]);
  p.product.bias = form == GELU_WITH_BIAS ? lk_tensor_data(arrays[BIAS]) : NULL;
  p.product.c = lk_tensor_data(arrays[C]);
  p.side = form == WIDE ? NULL : lk_tensor_data(arrays[SIDE]);
  return p;
}

static lk_status try_form(lk_device *device, int form, double *error) {
  static const lk_shape shapes[ARRAY_COUNT] = {{2, {M, K}}, {2, {K, N}}, {1, {N}}, {2, {M, N}}, {2, {M, N}}};
  LK_AUTO_LIST lk_tensor_list plain = {0};
  LK_AUTO_LIST lk_tensor_list fast = {0};
  LK_TRY(lk_tensor_list_new(ARRAY_COUNT, &plain));
  LK_TRY(lk_tensor_list_new(ARRAY_COUNT, &fast));
  for (int i = 0; i < ARRAY_COUNT; i++) {
    LK_TRY(lk_cuda_sample(&shapes[i], LK_FLOAT32, lk_device_cpu(), i, &plain.items[i]));
    /* This keeps the products near 0, where GELU differs from a ReLU, and no larger than the bias. */
    for (int at = 0; i == A && at < M * K; at++) ((float *)lk_tensor_data(plain.items[A]))[at] /= 16;
    bool is_wide = trials[form].is_wide && i >= C;
    LK_TRY(lk_tensor_duplicate(plain.items[i], is_wide ? LK_FLOAT32 : LK_BFLOAT16, device, &fast.items[i]));
  }
  lk_fused_matmul_arguments on_host = trial_on(form, plain.items), on_device = trial_on(form, fast.items);
  const char *refusal = NULL;
  run_plain(&on_host);
  LK_TRY(lk_cuda_fused_matmul_blas(device, &on_device, &refusal));
  if (refusal) lk_cuda_fail_trial();
  LK_TRY(lk_cuda_compare(plain.items[C], fast.items[C], error));
  return lk_cuda_compare(plain.items[SIDE], fast.items[SIDE], error);
}

#define CHECK_OF(form, text) \
  [form] = {"cuBLASLt's bfloat16 product with " text, "separate kernels", try_form, .variant = form}

static lk_status fused_matmul(lk_device *device, const void *arguments) {
  static lk_cuda_self_check checks[] = {CHECK_OF(GELU, "GELU"),
                                        CHECK_OF(GELU_WITH_BIAS, "a bias and GELU"),
                                        CHECK_OF(GELU_SLOPE, "GELU's gradient"),
                                        CHECK_OF(ROW_SUMS, "a bias's gradient"),
                                        CHECK_OF(WIDE, "a float32 result"),
                                        CHECK_OF(WIDE_ROW_SUMS, "a float32 result and a bias's gradient")};
  const lk_fused_matmul_arguments *p = arguments;
  bool trusted = false;
  *p->accepted = false;
  LK_TRY(lk_cuda_trusts_blas(device, LK_BFLOAT16, &trusted));
  if (!trusted) return LK_OK; /* The plain product that follows is counted. */
  LK_TRY(lk_cuda_trusts(device, &checks[form_of(p)], &trusted));
  if (!trusted) {
    lk_library_fallbacks[LK_LIBRARY_BLAS].retried++;
    return LK_OK;
  }
  const char *refusal = NULL;
  LK_TRY(lk_cuda_fused_matmul_blas(device, p, &refusal));
  *p->accepted = !refusal;
  if (refusal) {
    lk_cuda_note_fallback(device, LK_LIBRARY_BLAS, refusal, "as separate kernels",
                          "a fused bfloat16 product of [%lld, %lld] and [%lld, %lld]",
                          (long long)p->product.m, (long long)p->product.k, (long long)p->product.k,
                          (long long)p->product.n);
  }
  return LK_OK;
}
LK_KERNEL("fused_matmul", LK_BFLOAT16, fused_matmul);
