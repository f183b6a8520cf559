/* This file chooses between cuBLASLt and the tiled kernel. */
#include "backends/cuda/matmul.h"

#include "backends/cuda/self_check.h"
#include "tensor/copy.h"

/* The self-check runs a linear layer's three products, and a batch. The sizes are ones that tensor cores
 * take. */
enum { BATCH = 2, M = 8, N = 16, K = 24 };
static const lk_matmul_arguments trials[] = {
    {1, M, N, K, .a = {.leading = K}, .b = {.leading = K, .transposed = true}},
    {1, M, N, K, .a = {.leading = K}, .b = {.leading = N}},
    {1, M, N, K, .a = {.leading = M, .transposed = true}, .b = {.leading = N}, .accumulate = true},
    {BATCH, M, N, K, .a = {.leading = K, .batch_stride = (int64_t)M * K}, .b = {.leading = N}}};

static lk_status try_product(lk_device *device, lk_dtype dtype, lk_matmul_arguments product, double *error) {
  lk_shape shape = {3, {product.batch, M, N}};
  LK_AUTO lk_tensor *fast = NULL;
  LK_AUTO lk_tensor *plain = NULL;
  LK_TRY(lk_cuda_sample(&shape, dtype, device, 1, &fast));
  LK_TRY(lk_tensor_duplicate(fast, dtype, device, &plain));
  product.c = lk_tensor_data(fast);
  LK_TRY(lk_cuda_matmul_blas(device, dtype, &product));
  product.c = lk_tensor_data(plain);
  LK_TRY(lk_cuda_matmul_tiled(device, dtype, &product));
  return lk_cuda_compare(plain, fast, error);
}

static lk_status try_dtype(lk_device *device, int dtype, double *error) {
  LK_AUTO lk_tensor *factors = NULL;
  LK_TRY(lk_cuda_sample(&(lk_shape){2, {BATCH * M + N, K}}, dtype, device, 0, &factors));
  const char *a = lk_tensor_data(factors), *b = a + lk_dtype_size(dtype) * BATCH * M * K;
  for (int i = 0; i < LK_LENGTH(trials); i++) {
    lk_matmul_arguments product = trials[i];
    product.a.data = a;
    product.b.data = b;
    product.bias = product.b.transposed ? a : NULL;
    LK_TRY(try_product(device, dtype, product, error));
  }
  return LK_OK;
}

static lk_status multiply(lk_device *device, lk_cuda_self_check *check, const lk_matmul_arguments *p) {
  bool trusted = false,
       fits_int32 = (p->batch | p->m | p->n | p->k | p->a.leading | p->b.leading) <= INT32_MAX;
  if (fits_int32) LK_TRY(lk_cuda_trusts(device, check, &trusted));
  return (trusted ? lk_cuda_matmul_blas : lk_cuda_matmul_tiled)(device, check->variant, p);
}

#define MATMUL_KERNEL(name, dtype)                                                                  \
  static lk_status multiply_##name(lk_device *device, const void *product) {                        \
    static lk_cuda_self_check check = {"cuBLASLt's product in " #name, "a plain kernel", try_dtype, \
                                       .variant = dtype};                                           \
    return multiply(device, &check, product);                                                       \
  }                                                                                                 \
  LK_KERNEL("matmul", dtype, multiply_##name)

MATMUL_KERNEL(float16, LK_FLOAT16);
MATMUL_KERNEL(bfloat16, LK_BFLOAT16);
MATMUL_KERNEL(float32, LK_FLOAT32);
MATMUL_KERNEL(float64, LK_FLOAT64);

static lk_status multiply_int64(lk_device *device, const void *product) {
  return lk_cuda_matmul_tiled(device, LK_INT64, product);
}
LK_KERNEL("matmul", LK_INT64, multiply_int64);
