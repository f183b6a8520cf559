#include "ops/channel.h"

#include "autograd/graph.h"
#include "kernels/channel.h"
#include "ops/elementwise.h"
#include "ops/op.h"
#include "tensor/copy.h"

static lk_kernel sums_kernel = {.name = "channel_sums"}, affine_kernel = {.name = "channel_affine"};

static lk_status check_input(const lk_tensor *x) {
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(lk_tensor_ndim(x) >= 2, "expected shape [batch, channels, ...], got %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  return LK_OK;
}

/* `x` must not be empty. */
static lk_channel_sizes sizes_of(const lk_tensor *x) {
  int64_t outer = lk_tensor_size(x, 0), channels = lk_tensor_size(x, 1);
  return (lk_channel_sizes){outer, channels, x->numel / outer / channels};
}

static double values_per_channel(const lk_tensor *x) {
  return x->numel ? (double)x->numel / (double)lk_tensor_size(x, 1) : 1;
}

static lk_status channel_zeros(const lk_tensor *x, lk_tensor **out) {
  return lk_tensor_zeros(&(lk_shape){1, {lk_tensor_size(x, 1)}}, LK_FLOAT64, x->storage->device, out);
}

static lk_status row_of(lk_tensor *matrix, int row, lk_tensor **out) {
  LK_AUTO lk_tensor *part = NULL;
  LK_TRY(lk_tensor_alias(matrix, lk_layout_narrow(&matrix->layout, 0, row, 1), &part));
  return lk_tensor_reshaped(part, &(lk_shape){1, {lk_tensor_size(matrix, 1)}}, out);
}

static lk_status widened(lk_tensor *x, lk_tensor **out) {
  return lk_tensor_dense(x, lk_kernel_dtype(&affine_kernel, x->storage->device, x->dtype), out);
}

/* In both of these, `x` and what has its shape are widened, and the vectors are dense float64. */
static lk_status run_sums(lk_tensor *x, lk_tensor *weights, lk_tensor *centre, double divisor,
                          lk_tensor *sums, lk_tensor *products) {
  if (x->numel == 0) return LK_OK;
  lk_channel_sums_arguments arguments = {.sizes = sizes_of(x),
                                         .input = lk_tensor_data(x),
                                         .weights = weights ? lk_tensor_data(weights) : NULL,
                                         .centre = (double *)lk_tensor_data(centre),
                                         .divisor = divisor,
                                         .sums = (double *)lk_tensor_data(sums),
                                         .products = (double *)lk_tensor_data(products)};
  return lk_kernel_run(&sums_kernel, x->storage->device, x->dtype, &arguments);
}

/* Makes *out if that is NULL. It may be `x`. */
static lk_status run_affine(lk_tensor *x, lk_tensor *centre, lk_tensor *scale, lk_tensor *shift,
                            bool accumulate, lk_tensor **out) {
  if (!*out) LK_TRY(lk_tensor_new_like(x, out));
  if (x->numel == 0) return LK_OK;
  lk_channel_affine_arguments arguments = {.sizes = sizes_of(x),
                                           .input = lk_tensor_data(x),
                                           .centre = (double *)lk_tensor_data(centre),
                                           .scale = (double *)lk_tensor_data(scale),
                                           .shift = (double *)lk_tensor_data(shift),
                                           .accumulate = accumulate,
                                           .output = lk_tensor_data(*out)};
  return lk_kernel_run(&affine_kernel, x->storage->device, x->dtype, &arguments);
}

/* The gradient is dx = (x - mean) * 2 * dvariance / n + dmean / n. */
static lk_status moments_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *shares = NULL;
  LK_AUTO lk_tensor *scale = NULL;
  LK_AUTO lk_tensor *shift = NULL;
  LK_TRY(widened(node->saved[0], &x));
  LK_TRY(lk_tensor_dense(grad[0], LK_FLOAT64, &shares));
  LK_TRY(LK_APPLY(div, &shares, LK_TENSOR(shares), LK_REAL(values_per_channel(x))));
  LK_TRY(row_of(shares, 0, &shift));
  LK_TRY(row_of(shares, 1, &scale));
  LK_TRY(LK_APPLY(mul, &scale, LK_TENSOR(scale), LK_REAL(2)));
  if (x->dtype != node->saved[0]->dtype) return run_affine(x, node->saved[1], scale, shift, false, &into[0]);

  /* The gradient through channel_affine is usually there already, and adding to it saves a pass. */
  lk_tensor *total = NULL;
  LK_TRY(lk_node_gradient_sum(node, 0, &total));
  return run_affine(x, node->saved[1], scale, shift, true, &total);
}

lk_status lk_channel_moments(lk_tensor *x, lk_dtype dtype, lk_tensor **out) {
  static const lk_node_type type = {"channel_moments", .backward = moments_backward};
  LK_TRY(check_input(x));
  LK_REQUIRE(lk_dtype_is_floating(dtype), "dtype must be floating-point, got %s", lk_dtype_name(dtype));
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *moments = NULL;
  LK_AUTO lk_tensor *mean = NULL;
  LK_AUTO lk_tensor *variance = NULL;
  LK_AUTO lk_tensor *spare = NULL;
  LK_TRY(widened(x, &dense));
  LK_TRY(
      lk_tensor_zeros(&(lk_shape){2, {2, lk_tensor_size(x, 1)}}, LK_FLOAT64, x->storage->device, &moments));
  LK_TRY(row_of(moments, 0, &mean));
  LK_TRY(row_of(moments, 1, &variance));
  LK_TRY(channel_zeros(x, &spare));
  /* Squares are summed about the mean, in a second pass, so that a large mean cancels no digits. */
  LK_TRY(run_sums(dense, NULL, spare, values_per_channel(x), mean, variance));
  LK_TRY(run_sums(dense, NULL, mean, values_per_channel(x), spare, variance));
  LK_TRY(lk_tensor_cast(&moments, dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, &x, 1, moments, &node));
  if (node) {
    LK_TRY(lk_node_save(node, 0, x));
    LK_TRY(lk_node_save(node, 1, mean));
  }
  return lk_tensor_move(&moments, out);
}

enum { INPUT, CENTRE, SCALE, SHIFT, AFFINE_INPUTS };

static lk_status vector_gradients(lk_node *node, lk_tensor *g, lk_tensor **into) {
  lk_tensor *scale = node->saved[SCALE];
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *sums = NULL;
  LK_AUTO lk_tensor *products = NULL;
  LK_TRY(widened(node->saved[INPUT], &x));
  LK_TRY(channel_zeros(x, &sums));
  LK_TRY(channel_zeros(x, &products));
  LK_TRY(run_sums(x, g, node->saved[CENTRE], 1, sums, products));
  if (lk_node_wants(node, SCALE)) LK_TRY(lk_tensor_share(products, &into[SCALE]));
  if (lk_node_wants(node, SHIFT)) LK_TRY(lk_tensor_share(sums, &into[SHIFT]));
  if (!lk_node_wants(node, CENTRE)) return LK_OK;
  LK_TRY(LK_APPLY(mul, &sums, LK_TENSOR(sums), LK_TENSOR(scale)));
  return LK_APPLY(neg, &into[CENTRE], LK_TENSOR(sums));
}

static lk_status affine_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *g = NULL;
  LK_AUTO lk_tensor *zeros = NULL;
  LK_TRY(widened(grad[0], &g));
  if (node->saved[INPUT]) LK_TRY(vector_gradients(node, g, into));
  if (!lk_node_wants(node, INPUT)) return LK_OK;
  LK_TRY(channel_zeros(g, &zeros));
  lk_tensor *dense = g;
  if (dense == grad[0]) lk_tensor_clear(&g); /* this reference would stand in the way of its reuse */
  LK_TRY(lk_node_reuse_gradient(node, dense, false, &into[INPUT]));
  return run_affine(dense, zeros, node->saved[SCALE], zeros, false, &into[INPUT]);
}

/* The result is always a copy, so that a running mean may change between a forward and its backward. */
static lk_status channel_vector(const lk_tensor *x, const char *name, lk_tensor *given, lk_tensor **out) {
  if (!given) return channel_zeros(x, out);
  LK_TRY(lk_tensor_check_floating(given));
  LK_TRY(lk_tensor_check_same_device(x, given));
  LK_REQUIRE(lk_tensor_ndim(given) == 1 && given->numel == lk_tensor_size(x, 1),
             "%s has shape %s, but an input of shape %s has %lld channels", name,
             LK_SHAPE_TEXT(&given->layout.shape), LK_SHAPE_TEXT(&x->layout.shape),
             (long long)lk_tensor_size(x, 1));
  return lk_tensor_duplicate(given, LK_FLOAT64, x->storage->device, out);
}

lk_status lk_channel_affine(lk_tensor *x, lk_tensor *centre, lk_tensor *scale, lk_tensor *shift,
                            lk_tensor **out) {
  static const lk_node_type type = {"channel_affine", .backward = affine_backward};
  static const char *const names[AFFINE_INPUTS] = {"x", "centre", "scale", "shift"};
  lk_tensor *given[AFFINE_INPUTS] = {x, centre, scale, shift};
  LK_TRY(check_input(x));
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_list_new(AFFINE_INPUTS, &dense));
  for (int i = CENTRE; i <= SHIFT; i++) LK_TRY(channel_vector(x, names[i], given[i], &dense.items[i]));
  LK_TRY(widened(x, &dense.items[INPUT]));
  LK_TRY(
      run_affine(dense.items[INPUT], dense.items[CENTRE], dense.items[SCALE], dense.items[SHIFT], false, &y));
  LK_TRY(lk_tensor_cast(&y, x->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, given, AFFINE_INPUTS, y, &node));
  if (node) {
    bool needs_sums = lk_graph_needed(&given[CENTRE], AFFINE_INPUTS - CENTRE);
    LK_TRY(lk_node_save(node, INPUT, needs_sums ? x : NULL));
    LK_TRY(lk_node_save(node, CENTRE, dense.items[CENTRE]));
    LK_TRY(lk_node_save(node, SCALE, dense.items[SCALE]));
  }
  return lk_tensor_move(&y, out);
}

LK_FUNCTIONAL_OP(channel_moments, "tensor x, *, dtype? dtype -> tensor",
                 "Two rows: the mean and the biased variance at each position of dimension 2.") {
  return lk_channel_moments(in[0].tensor, in[1].given ? in[1].dtype : in[0].tensor->dtype, &out->tensor);
}

LK_FUNCTIONAL_OP(channel_affine, "tensor x, tensor centre, tensor scale, tensor? shift -> tensor",
                 "(x - centre) * scale + shift, for vectors that run along dimension 2.") {
  return lk_channel_affine(in[0].tensor, in[1].tensor, in[2].tensor, in[3].given ? in[3].tensor : NULL,
                           &out->tensor);
}
