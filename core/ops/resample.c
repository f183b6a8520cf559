/* This op resizes one dimension. F.interpolate applies it to each dimension of an image in turn. */
#include "kernels/resample.h"

#include "autograd/graph.h"
#include "ops/layer_steps.h"
#include "ops/resample_filters.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel forward_kernel = {.name = "resample"}, transposed_kernel = {.name = "resample_transposed"};

enum { SPANS, WEIGHTS, MATRIX_PARTS };

typedef struct product_plan {
  int dim;
  int64_t inputs;
  bool transposed;
} product_plan;

static lk_status multiply_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into);

/* x has the dtype of the weights. */
static lk_status multiply(lk_tensor *x, lk_tensor *const *matrix, product_plan plan, lk_tensor **out) {
  static const lk_node_type type = {"resample", sizeof plan, .backward = multiply_backward, .is_linear = true,
                                    .differentiable_backward = multiply_backward};
  lk_shape shape = x->layout.shape;
  int64_t outputs = lk_tensor_size(matrix[SPANS], 0);
  shape.size[plan.dim] = plan.transposed ? plan.inputs : outputs;
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_dense(x, matrix[WEIGHTS]->dtype, &dense));
  LK_TRY(lk_tensor_new(&shape, dense->dtype, x->storage->device, &y));
  lk_resample_arguments arguments = {.outer = lk_shape_product(&shape, 0, plan.dim),
                                     .inputs = plan.inputs,
                                     .outputs = outputs,
                                     .inner = lk_shape_product(&shape, plan.dim + 1, shape.ndim),
                                     .taps = lk_tensor_size(matrix[WEIGHTS], 1),
                                     .spans = lk_tensor_data(matrix[SPANS]),
                                     .weights = lk_tensor_data(matrix[WEIGHTS]),
                                     .input = lk_tensor_data(plan.transposed ? y : dense),
                                     .output = lk_tensor_data(plan.transposed ? dense : y)};
  lk_kernel *kernel = plan.transposed ? &transposed_kernel : &forward_kernel;
  if (y->numel > 0) LK_TRY(lk_kernel_run(kernel, x->storage->device, y->dtype, &arguments));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) *(product_plan *)node->state = plan;
  for (int i = 0; node && i < MATRIX_PARTS; i++) LK_TRY(lk_node_save(node, i, matrix[i]));
  return lk_tensor_move(&y, out);
}

static lk_status multiply_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  product_plan plan = *(const product_plan *)node->state;
  plan.transposed = !plan.transposed;
  return multiply(grad[0], node->saved, plan, &into[0]);
}

/* The matrix is built on the host, at a cost that grows with its sizes even if x is empty. */
enum { MOST_POSITIONS = 1 << 26 };

static lk_status read_resampling(const lk_value *in, int dim, lk_resampling *r) {
  *r = (lk_resampling){
      .inputs = lk_tensor_size(in[0].tensor, dim), .outputs = in[2].integer, .align_corners = in[5].flag};
  LK_TRY(lk_filter_find(in[3].string, &r->filter));
  LK_REQUIRE(LK_MIN(r->inputs, r->outputs) >= 1 && LK_MAX(r->inputs, r->outputs) <= MOST_POSITIONS,
             "dimension %d would go from size %lld to %lld, but both must be from 1 to %d", dim + 1,
             (long long)r->inputs, (long long)r->outputs, MOST_POSITIONS);
  double inputs = (double)r->inputs, outputs = (double)r->outputs;
  LK_REQUIRE(!in[4].given || floor(inputs * in[4].number) == outputs,
             "a scale_factor of %g does not take size %lld to %lld", in[4].number, (long long)r->inputs,
             (long long)r->outputs);
  if (r->align_corners)
    r->step = outputs > 1 ? (inputs - 1) / (outputs - 1) : 0;
  else
    r->step = in[4].given ? 1 / in[4].number : inputs / outputs;
  return LK_OK;
}

LK_FUNCTIONAL_OP(resample,
                 "tensor x, index dim, integer size, string filter = linear, *, number? scale_factor, "
                 "bool align_corners = false -> tensor",
                 "x with one dimension resized, as interpolate resizes each.") {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  lk_resampling resampling;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *spans = NULL;
  LK_AUTO lk_tensor *weights = NULL;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(lk_shape_real_dim(&x->layout.shape, in[1].index, &dim));
  LK_TRY(read_resampling(in, dim, &resampling));
  LK_TRY(lk_to_wide(x, &y));
  LK_TRY(lk_resampling_matrix(&resampling, &spans, &weights));
  LK_TRY(lk_to(spans, LK_INT64, x->storage->device, &spans));
  LK_TRY(lk_tensor_cast(&weights, y->dtype));
  LK_TRY(lk_to(weights, y->dtype, x->storage->device, &weights));
  LK_TRY(multiply(y, (lk_tensor *[]){spans, weights}, (product_plan){dim, resampling.inputs, false}, &y));
  return lk_to_dtype(y, x->dtype, &out->tensor);
}
