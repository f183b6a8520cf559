/* This file offers cuBLASLt a product in one form after another, each of which asks less of it. */
#include "backends/cuda/matmul.h"

#include "backends/cuda/fallback.h"
#include "tensor/copy.h"

/* With every size a multiple of this, each row of a dense matrix starts on a boundary of 16 bytes. */
enum { ALIGNED_ELEMENTS = 8 };

typedef struct request {
  lk_device *device;
  lk_dtype dtype;
  bool in_tf32;
  const lk_matmul_arguments *product;
} request;

static lk_status borrow_matrix(const request *r, lk_matrix x, int64_t batch, int64_t rows, int64_t columns,
                               lk_tensor **out) {
  lk_layout layout = {{3, {batch, rows, columns}},
                      .stride = {x.batch_stride, x.transposed ? 1 : x.leading, x.transposed ? x.leading : 1}};
  return lk_cuda_borrow(r->device, x.data, r->dtype, layout, out);
}

static lk_status borrow_result(const request *r, lk_tensor **out) {
  const lk_matmul_arguments *p = r->product;
  return borrow_matrix(r, (lk_matrix){p->c, p->n, .batch_stride = p->m * p->n}, p->batch, p->m, p->n, out);
}

/* Fills `sums` with what the product is added to. */
static lk_status write_addend(const request *r, lk_tensor *sums) {
  const lk_matmul_arguments *p = r->product;
  LK_AUTO lk_tensor *addend = NULL;
  if (p->bias) LK_TRY(borrow_matrix(r, (lk_matrix){.data = p->bias}, 1, 1, p->n, &addend));
  if (p->accumulate) LK_TRY(borrow_result(r, &addend));
  return addend ? lk_tensor_copy(sums, addend) : LK_OK;
}

static lk_status try_without_epilogue(const request *r, const char **refusal) {
  LK_AUTO lk_tensor *result = NULL;
  LK_TRY(borrow_result(r, &result));
  LK_TRY(write_addend(r, result));
  lk_matmul_arguments bare = *r->product;
  bare.bias = NULL;
  bare.accumulate = true;
  return lk_cuda_matmul_blas(r->device, r->dtype, r->in_tf32, &bare, refusal);
}

/* Makes zeros whose matrices are at least as large as those of `x`, and the corner that has its shape. */
static lk_status new_padded(const lk_tensor *x, lk_dtype dtype, lk_tensor **whole, lk_tensor **corner) {
  lk_shape shape = x->layout.shape;
  for (int dim = 1; dim < 3; dim++)
    shape.size[dim] = LK_CEIL_DIV(shape.size[dim], ALIGNED_ELEMENTS) * ALIGNED_ELEMENTS;
  LK_TRY(lk_tensor_zeros(&shape, dtype, x->storage->device, whole));
  lk_layout layout = (*whole)->layout;
  layout.shape = x->layout.shape;
  return lk_tensor_alias(*whole, layout, corner);
}

static lk_status copy_factor(const request *r, lk_matrix *factor, int64_t rows, int64_t columns,
                             lk_dtype dtype, lk_tensor **out) {
  LK_AUTO lk_tensor *given = NULL;
  LK_AUTO lk_tensor *corner = NULL;
  LK_TRY(borrow_matrix(r, *factor, factor->batch_stride ? r->product->batch : 1, rows, columns, &given));
  LK_TRY(new_padded(given, dtype, out, &corner));
  const int64_t *stride = (*out)->layout.stride;
  *factor =
      (lk_matrix){lk_tensor_data(*out), stride[1], .batch_stride = factor->batch_stride ? stride[0] : 0};
  return lk_tensor_copy(corner, given);
}

static lk_status try_on_copies(const request *r, lk_dtype dtype, const char **refusal) {
  lk_matmul_arguments p = *r->product;
  LK_AUTO lk_tensor *a = NULL;
  LK_AUTO lk_tensor *b = NULL;
  LK_AUTO lk_tensor *c = NULL;
  LK_AUTO lk_tensor *corner = NULL;
  LK_AUTO lk_tensor *result = NULL;
  LK_TRY(copy_factor(r, &p.a, p.m, p.k, dtype, &a));
  LK_TRY(copy_factor(r, &p.b, p.k, p.n, dtype, &b));
  LK_TRY(borrow_result(r, &result));
  LK_TRY(new_padded(result, dtype, &c, &corner));
  LK_TRY(write_addend(r, corner));
  lk_matmul_arguments padded = {
      p.batch, lk_tensor_size(a, 1), lk_tensor_size(b, 2), lk_tensor_size(a, 2), p.a,
      p.b,     lk_tensor_data(c),    .accumulate = true};
  LK_TRY(lk_cuda_matmul_blas(r->device, dtype, r->in_tf32, &padded, refusal));
  return *refusal ? LK_OK : lk_tensor_copy(result, corner);
}

/* Leaves `*form` NULL if cuBLASLt declines them all. */
static lk_status try_other_forms(const request *r, const char **form) {
  const char *refusal = "";
  if (r->product->bias) {
    *form = "with the bias added separately";
    LK_TRY(try_without_epilogue(r, &refusal));
  }
  if (refusal) {
    *form = "on aligned copies";
    LK_TRY(try_on_copies(r, r->dtype, &refusal));
  }
  bool may_widen = false;
  if (refusal && lk_dtype_size(r->dtype) == 2) LK_TRY(lk_cuda_trusts_blas(r->device, LK_FLOAT32, &may_widen));
  if (may_widen) {
    *form = "in float32";
    LK_TRY(try_on_copies(r, LK_FLOAT32, &refusal));
  }
  if (refusal) *form = NULL;
  return LK_OK;
}

lk_status lk_cuda_matmul_retrying(lk_device *device, lk_dtype dtype, bool in_tf32,
                                  const lk_matmul_arguments *product) {
  const char *refusal = NULL, *form = NULL;
  LK_TRY(lk_cuda_matmul_blas(device, dtype, in_tf32, product, &refusal));
  if (!refusal) return LK_OK;
  lk_status status = try_other_forms(&(request){device, dtype, in_tf32, product}, &form);
  if (status == LK_ERROR_MEMORY) /* The plain kernel needs no copies. */
    form = NULL;
  else
    LK_TRY(status);
  if (!form) LK_TRY(lk_cuda_matmul_tiled(device, dtype, product));
  lk_cuda_note_fallback(device, LK_LIBRARY_BLAS, refusal, form,
                        "a %s product of [%lld, %lld] and [%lld, %lld]", lk_dtype_name(dtype),
                        (long long)product->m, (long long)product->k, (long long)product->k,
                        (long long)product->n);
  return LK_OK;
}
