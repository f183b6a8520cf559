#include "ops/channel.h"

#include "autograd/differentiable.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/op.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "tensor/copy.h"
#include "tensor/format.h"

enum { SUMMARY, GRAD_CARRIER, SCALE_CARRIER, OUTPUTS };
enum { SAVED_INPUT, SAVED_SUMMARY };

static double values_per_channel(const lk_tensor *x) {
  return x->numel ? (double)x->numel / (double)lk_tensor_size(x, 1) : 1;
}

/* The gradient is dx = (x - mean) * 2 * dvariance / n + dmean / n, plus what the carriers bring. */
static lk_status moments_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_tensor *summary = node->saved[SAVED_SUMMARY];
  bool channels_last = lk_tensor_keeps_channels_last(node->saved[SAVED_INPUT]);
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *of_summary = NULL;
  LK_AUTO lk_tensor *carried = NULL;
  LK_TRY(lk_channel_prepare(node->saved[SAVED_INPUT], channels_last, &x));
  LK_TRY(grad[SUMMARY]
             ? lk_tensor_dense(grad[SUMMARY], LK_FLOAT64, &of_summary)
             : lk_tensor_zeros(&summary->layout.shape, LK_FLOAT64, x->storage->device, &of_summary));
  const double *rows = lk_tensor_data(of_summary);
  lk_channel_affine_arguments line = {.centre = lk_tensor_data(summary),
                                      .scale = rows + LK_SUMMARY_VARIANCE * lk_tensor_size(x, 1),
                                      .shift = rows,
                                      .scale_by = 2 / values_per_channel(x),
                                      .shift_by = 1 / values_per_channel(x)};
  if (grad[GRAD_CARRIER]) {
    LK_TRY(lk_channel_prepare(grad[GRAD_CARRIER], channels_last, &carried));
    lk_tensor *addend = carried;
    if (addend == grad[GRAD_CARRIER])
      lk_tensor_clear(&carried); /* This reference would stand in the way of its reuse. */
    LK_TRY(lk_node_reuse_gradient(node, addend, channels_last, &into[0]));
    line.addend = lk_tensor_data(addend);
    line.gain = lk_tensor_data(grad[SCALE_CARRIER]);
  }
  return lk_channel_run_affine(x, channels_last, line, &into[0]);
}

static lk_status recorded_row(lk_tensor *summary, int row, lk_tensor **out) {
  LK_TRY(lk_select(summary, lk_tensor_ndim(summary) - 2, row, out));
  LK_TRY(lk_flatten(*out, 0, -1, out));
  return lk_to(*out, LK_FLOAT64, summary->storage->device, out);
}

/* Nothing is sent to the carriers in such a backward. */
static lk_status moments_differentiable_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *mean = NULL;
  LK_AUTO lk_tensor *scale = NULL;
  LK_AUTO lk_tensor *shift = NULL;
  LK_TRY(lk_node_input(node, 0, node->saved[SAVED_INPUT], &x));
  LK_TRY(lk_node_output(node, SUMMARY, node->saved[SAVED_SUMMARY], &mean));
  LK_TRY(recorded_row(mean, LK_SUMMARY_MEAN, &mean));
  LK_TRY(recorded_row(grad[SUMMARY], LK_SUMMARY_MEAN, &shift));
  LK_TRY(recorded_row(grad[SUMMARY], LK_SUMMARY_VARIANCE, &scale));
  LK_TRY(LK_APPLY(div, &shift, LK_TENSOR(shift), LK_REAL(values_per_channel(x))));
  LK_TRY(LK_APPLY(div, &scale, LK_TENSOR(scale), LK_REAL(values_per_channel(x) / 2)));
  return lk_channel_affine(x, mean, scale, shift, &into[0]);
}

static const lk_node_type moments_type = {"channel_moments", .backward = moments_backward,
                                          .differentiable_backward = moments_differentiable_backward};

static lk_status record(lk_tensor *x, lk_tensor *exact, lk_tensor *result) {
  if (!lk_graph_needed(&x, 1)) return LK_OK;
  lk_node *node = NULL;
  LK_TRY(lk_node_new(&moments_type, &x, 1, OUTPUTS, &node));
  lk_node_attach(node, SUMMARY, result);
  lk_node_release(node);
  LK_TRY(lk_node_save(node, SAVED_INPUT, x));
  return lk_node_save(node, SAVED_SUMMARY, exact);
}

/* The shape's last two sizes are the rows and the channels. */
static lk_status summarise(lk_tensor *x, const lk_shape *shape, const lk_batch_norm_arguments *then,
                           lk_tensor **out) {
  bool channels_last = lk_tensor_keeps_channels_last(x);
  LK_AUTO lk_tensor *dense = NULL;
  LK_TRY(lk_channel_prepare(x, channels_last, &dense));
  LK_TRY(lk_tensor_new(shape, LK_FLOAT64, x->storage->device, out));
  lk_channel_sums_arguments arguments = {.summary = lk_tensor_data(*out),
                                         .rows = (int)shape->size[shape->ndim - 2]};
  if (then) {
    arguments.then = *then;
    arguments.then.summaries = (lk_summaries){arguments.summary, 1};
  }
  return lk_channel_run_sums(dense, channels_last, arguments);
}

lk_status lk_channel_summary(lk_tensor *x, const lk_batch_norm_arguments *then, lk_tensor **out) {
  LK_TRY(lk_channel_check_input(x));
  LK_AUTO lk_tensor *summary = NULL;
  LK_TRY(summarise(x, &(lk_shape){3, {1, LK_SUMMARY_ROWS, lk_tensor_size(x, 1)}}, then, &summary));
  LK_TRY(record(x, summary, summary));
  return lk_tensor_move(&summary, out);
}

lk_status lk_channel_moments(lk_tensor *x, lk_dtype dtype, lk_tensor **out) {
  LK_TRY(lk_channel_check_input(x));
  LK_REQUIRE(lk_dtype_is_floating(dtype), "dtype must be floating-point, got %s", lk_dtype_name(dtype));
  LK_AUTO lk_tensor *exact = NULL;
  LK_AUTO lk_tensor *moments = NULL;
  LK_TRY(summarise(x, &(lk_shape){2, {2, lk_tensor_size(x, 1)}}, NULL, &exact));
  /* This is a copy in any dtype, so that a script may change it in place. */
  LK_TRY(lk_tensor_duplicate(exact, dtype, x->storage->device, &moments));
  LK_TRY(record(x, exact, moments));
  return lk_tensor_move(&moments, out);
}

lk_status lk_channel_take_carriers(const lk_tensor *summary, lk_tensor *x, lk_tensor **for_grad,
                                   lk_tensor **for_scale) {
  lk_node *node = summary ? lk_tensor_node(summary) : NULL;
  if (!node || node->type != &moments_type || node->outputs[GRAD_CARRIER].device) return LK_OK;
  lk_edge edge;
  LK_TRY(lk_tensor_edge(x, &edge));
  if (edge.node != node->inputs[0].node || edge.output != node->inputs[0].output) return LK_OK;
  LK_TRY(lk_tensor_alias(x, x->layout, for_grad));
  LK_TRY(lk_channel_row(summary, 0, for_scale));
  lk_node_attach(node, GRAD_CARRIER, *for_grad);
  lk_node_attach(node, SCALE_CARRIER, *for_scale);
  return LK_OK;
}

LK_FUNCTIONAL_OP(channel_moments, "tensor x, *, dtype? dtype -> tensor",
                 "Two rows: the mean and the biased variance at each position of dimension 2.") {
  return lk_channel_moments(in[0].tensor, in[1].given ? in[1].dtype : in[0].tensor->dtype, &out->tensor);
}
