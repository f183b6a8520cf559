/* This file chooses between cuBLASLt and the tiled kernel. */
#include "backends/cuda/matmul.h"

#include "backends/cuda/self_check.h"
#include "capture/precision.h"
#include "tensor/copy.h"

/* The self-check runs a linear layer's three products, and a batch. The sizes are ones that tensor cores
 * take. */
enum { BATCH = 2, M = 8, N = 16, K = 24 };
static const lk_matmul_arguments trials[] = {
    {1, M, N, K, .a = {.leading = K}, .b = {.leading = K, .transposed = true}},
    {1, M, N, K, .a = {.leading = K}, .b = {.leading = N}},
    {1, M, N, K, .a = {.leading = M, .transposed = true}, .b = {.leading = N}, .accumulate = true},
    {BATCH, M, N, K, .a = {.leading = K, .batch_stride = (int64_t)M * K}, .b = {.leading = N}}};

/* A self-check's variant is a dtype, or this. */
enum { TF32 = LK_KERNEL_DTYPES };

static lk_status try_product(lk_device *device, lk_dtype dtype, bool in_tf32, lk_matmul_arguments product,
                             double *error) {
  lk_shape shape = {3, {product.batch, M, N}};
  LK_AUTO lk_tensor *fast = NULL;
  LK_AUTO lk_tensor *plain = NULL;
  LK_TRY(lk_cuda_sample(&shape, dtype, device, 1, &fast));
  LK_TRY(lk_tensor_duplicate(fast, dtype, device, &plain));
  product.c = lk_tensor_data(fast);
  LK_TRY(lk_cuda_matmul_retrying(device, dtype, in_tf32, &product));
  product.c = lk_tensor_data(plain);
  LK_TRY(lk_cuda_matmul_tiled(device, dtype, &product));
  return lk_cuda_compare(plain, fast, error);
}

static lk_status try_variant(lk_device *device, int variant, double *error) {
  lk_dtype dtype = variant == TF32 ? LK_FLOAT32 : (lk_dtype)variant;
  LK_AUTO lk_tensor *factors = NULL;
  LK_TRY(lk_cuda_sample(&(lk_shape){2, {BATCH * M + N, K}}, dtype, device, 0, &factors));
  const char *a = lk_tensor_data(factors), *b = a + lk_dtype_size(dtype) * BATCH * M * K;
  for (int i = 0; i < LK_LENGTH(trials); i++) {
    lk_matmul_arguments product = trials[i];
    product.a.data = a;
    product.b.data = b;
    product.bias = product.b.transposed ? a : NULL;
    LK_TRY(try_product(device, dtype, variant == TF32, product, error));
  }
  return LK_OK;
}

#define CHECK_OF(dtype, name, instead) \
  [dtype] = {"cuBLASLt's product in " name, instead, try_variant, .variant = dtype}

static lk_cuda_self_check checks[] = {
    CHECK_OF(LK_FLOAT16, "float16", "a plain kernel"), CHECK_OF(LK_BFLOAT16, "bfloat16", "a plain kernel"),
    CHECK_OF(LK_FLOAT32, "float32", "a plain kernel"), CHECK_OF(LK_FLOAT64, "float64", "a plain kernel"),
    CHECK_OF(TF32, "TF32", "float32")};

lk_status lk_cuda_trusts_blas(lk_device *device, lk_dtype dtype, bool *trusted) {
  return lk_cuda_trusts(device, &checks[dtype], trusted);
}

static lk_status multiply(lk_device *device, lk_dtype dtype, const lk_matmul_arguments *p) {
  bool trusted = false, in_tf32 = false;
  lk_precision precision = LK_PRECISION_HIGHEST;
  if (dtype == LK_FLOAT32) LK_TRY(lk_precision_get(LK_LIBRARY_BLAS, &precision));
  LK_TRY(lk_cuda_trusts_blas(device, dtype, &trusted));
  if (trusted && precision != LK_PRECISION_HIGHEST) LK_TRY(lk_cuda_trusts(device, &checks[TF32], &in_tf32));
  if (trusted) return lk_cuda_matmul_retrying(device, dtype, in_tf32, p);
  lk_library_fallbacks[LK_LIBRARY_BLAS].plain += !lk_cuda_is_in_trial();
  return lk_cuda_matmul_tiled(device, dtype, p);
}

#define MATMUL_KERNEL(name, dtype)                                           \
  static lk_status multiply_##name(lk_device *device, const void *product) { \
    return multiply(device, dtype, product);                                 \
  }                                                                          \
  LK_KERNEL("matmul", dtype, multiply_##name)

MATMUL_KERNEL(float16, LK_FLOAT16);
MATMUL_KERNEL(bfloat16, LK_BFLOAT16);
MATMUL_KERNEL(float32, LK_FLOAT32);
MATMUL_KERNEL(float64, LK_FLOAT64);

static lk_status multiply_int64(lk_device *device, const void *product) {
  return lk_cuda_matmul_tiled(device, LK_INT64, product);
}
LK_KERNEL("matmul", LK_INT64, multiply_int64);
