#include "tensor/reduce.h"

#include "tensor/copy.h"

static lk_kernel sum_kernel = {.name = "sum"};

/* Orders the dimensions as outer, reduced, inner. That moves nothing when the reduced ones are neighbours. */
static lk_layout group_dimensions(const lk_layout *layout, lk_dim_set dims, lk_reduce_arguments *sizes) {
  int ndim = layout->shape.ndim, inner_start = ndim, order[LK_MAX_DIMS], placed = 0;
  while (inner_start > 0 && !(dims >> (inner_start - 1) & 1U)) inner_start--;
  for (int dim = 0; dim < inner_start; dim++) {
    if (!(dims >> dim & 1U)) order[placed++] = dim;
  }
  int reduced_start = placed;
  for (int dim = 0; dim < ndim; dim++) {
    if (dim >= inner_start || dims >> dim & 1U) order[placed++] = dim;
  }
  lk_layout grouped = lk_layout_permute(layout, order);
  sizes->outer = lk_shape_product(&grouped.shape, 0, reduced_start);
  sizes->size = lk_shape_product(&grouped.shape, reduced_start, inner_start);
  sizes->inner = lk_shape_product(&grouped.shape, inner_start, ndim);
  return grouped;
}

static lk_status reduce(lk_kernel *kernel, lk_tensor *input, lk_dim_set dims, double divisor,
                        lk_dtype result_dtype, lk_tensor **values, lk_tensor **positions) {
  lk_device *device = input->storage->device;
  lk_dtype dtype = input->dtype;
  lk_shape shape = input->layout.shape;
  for (int dim = 0; dim < shape.ndim; dim++) {
    if (dims >> dim & 1U) shape.size[dim] = 1;
  }
  lk_reduce_arguments arguments = {.dtype = dtype, .divisor = divisor};
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *result = NULL;
  LK_AUTO lk_tensor *winners = NULL;
  LK_TRY(lk_tensor_alias(input, group_dimensions(&input->layout, dims, &arguments), &dense));
  LK_TRY(lk_tensor_dense(dense, dtype, &dense));
  LK_TRY(lk_tensor_new(&shape, result_dtype, device, &result));
  if (positions) LK_TRY(lk_tensor_new(&shape, LK_INT64, device, &winners));

  arguments.input = lk_tensor_data(dense);
  arguments.output = lk_tensor_data(result);
  arguments.positions = winners ? lk_tensor_data(winners) : NULL;
  if (result->numel > 0) LK_TRY(lk_kernel_run(kernel, device, dtype, &arguments));
  if (positions) lk_tensor_move(&winners, positions);
  return lk_tensor_move(&result, values);
}

lk_status lk_tensor_reduce(lk_kernel *kernel, lk_tensor *input, lk_dim_set dims, double divisor,
                           lk_tensor **out) {
  return reduce(kernel, input, dims, divisor, lk_dtype_widened(input->dtype), out, NULL);
}

lk_status lk_tensor_choose(lk_kernel *kernel, lk_tensor *input, lk_dim_set dims, lk_tensor **values,
                           lk_tensor **positions) {
  return reduce(kernel, input, dims, 1, input->dtype, values, positions);
}

lk_status lk_tensor_sum(lk_tensor *input, lk_dim_set dims, double divisor, lk_tensor **out) {
  return lk_tensor_reduce(&sum_kernel, input, dims, divisor, out);
}

lk_status lk_tensor_sum_to(lk_tensor *input, const lk_shape *shape, lk_tensor **out) {
  if (lk_shape_equal(&input->layout.shape, shape)) return lk_tensor_share(input, out);
  int added = lk_tensor_ndim(input) - shape->ndim;
  lk_dim_set dims = 0;
  for (int dim = 0; dim < lk_tensor_ndim(input); dim++) {
    if (dim < added || shape->size[dim - added] == 1) dims |= 1U << dim;
  }
  LK_AUTO lk_tensor *sum = NULL;
  LK_TRY(lk_tensor_sum(input, dims, 1, &sum));
  sum->layout = lk_layout_contiguous(shape);
  return lk_tensor_move(&sum, out);
}
