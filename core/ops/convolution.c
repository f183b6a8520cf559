/* This file checks a convolution's arguments, and turns them into a pass (convolution_pass.h). */
#include "ops/convolution.h"

#include "ops/convolution_pass.h"
#include "ops/join.h"
#include "ops/view.h"
#include "ops/window.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <string.h>

/* These are the words for each number of axes. */
typedef struct wording {
  const char *names[2], *sizes, *sizes_in_prose, *lines[LK_MOST_AXES], *several;
} wording;

static const wording wordings[] = {
    [1] = {{"conv1d", "conv_transpose1d"}, "length", "length", {"elements"}, ""},
    [2] = {{"conv2d", "conv_transpose2d"},
           "height, width",
           "height and width",
           {"rows", "columns"},
           " or a pair"},
    [3] = {{"conv3d", "conv_transpose3d"},
           "depth, height, width",
           "depth, height and width",
           {"layers", "rows", "columns"},
           " or three"}};

static lk_status check_each(const char *name, const int64_t *values, int count, int64_t least) {
  for (int i = 0; i < count; i++) LK_TRY(lk_size_check(name, values[i], least));
  return LK_OK;
}

static lk_status check_extents(const char *whose, const int64_t *sizes, int axes) {
  for (int i = 0; i < axes; i++) {
    LK_REQUIRE(sizes[i] >= 1 && sizes[i] <= INT32_MAX, "the %s of the %s must be from 1 to %d, got %lld",
               wordings[axes].sizes_in_prose, whose, INT32_MAX, (long long)sizes[i]);
  }
  return LK_OK;
}

static lk_status check_alike(const lk_tensor *x, const char *name, const lk_tensor *other) {
  LK_TRY(lk_tensor_check_same_device(x, other));
  LK_REQUIRE(x->dtype == other->dtype, "the input is %s, but the %s is %s; convert one with :to",
             lk_dtype_name(x->dtype), name, lk_dtype_name(other->dtype));
  return LK_OK;
}

static lk_status check_input(const lk_tensor *x, int axes) {
  const lk_shape *shape = &x->layout.shape;
  const char *sizes = wordings[axes].sizes;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(shape->ndim == axes + 1 || shape->ndim == axes + 2,
             "expected shape [batch, channels, %s] or [channels, %s], got %s", sizes, sizes,
             LK_SHAPE_TEXT(shape));
  return check_extents("input", &shape->size[shape->ndim - axes], axes);
}

static lk_status check_tensors(const lk_tensor *x, const lk_tensor *weight, const lk_tensor *bias,
                               const lk_convolution_options *options) {
  const lk_shape *shape = &weight->layout.shape;
  int64_t groups = options->groups;
  bool transposed = options->transposed;
  LK_TRY(check_input(x, options->axes));
  LK_TRY(check_alike(x, "weight", weight));
  LK_REQUIRE(shape->ndim == options->axes + 2 && weight->numel > 0,
             "the weight must have shape [%s / groups, %s] and not be empty, got %s",
             transposed ? "in_channels, out_channels" : "out_channels, in_channels",
             wordings[options->axes].sizes, LK_SHAPE_TEXT(shape));
  LK_REQUIRE(groups > 0 && shape->size[0] % groups == 0,
             "groups must be a positive divisor of the weight's %lld %s channels, got %lld",
             (long long)shape->size[0], transposed ? "input" : "output", (long long)groups);
  int64_t channels = lk_tensor_size(x, lk_tensor_ndim(x) - options->axes - 1);
  int64_t inputs = transposed ? shape->size[0] : shape->size[1] * groups;
  int64_t outputs = transposed ? shape->size[1] * groups : shape->size[0];
  LK_REQUIRE(channels == inputs,
             "an input of shape %s has %lld channels, but a weight of shape %s with groups = %lld needs %lld",
             LK_SHAPE_TEXT(&x->layout.shape), (long long)channels, LK_SHAPE_TEXT(shape), (long long)groups,
             (long long)inputs);
  if (!bias) return LK_OK;
  LK_REQUIRE(lk_tensor_ndim(bias) == 1 && bias->numel == outputs,
             "the bias has shape %s, but a weight of shape %s needs [%lld]",
             LK_SHAPE_TEXT(&bias->layout.shape), LK_SHAPE_TEXT(shape), (long long)outputs);
  return check_alike(x, "bias", bias);
}

static lk_status check_options(const lk_tensor *weight, const lk_convolution_options *options) {
  LK_TRY(check_each("kernel_size", &weight->layout.shape.size[2], options->axes, 1));
  LK_TRY(check_each("stride", options->stride, options->axes, 1));
  LK_TRY(check_each("padding", options->padding, options->axes, 0));
  LK_TRY(check_each("output_padding", options->output_padding, options->axes, 0));
  return check_each("dilation", options->dilation, options->axes, 1);
}

static lk_status append_zeros(lk_tensor **x, int dim, int64_t count) {
  if (count == 0) return LK_OK;
  LK_AUTO lk_tensor *zeros = NULL;
  lk_shape shape = (*x)->layout.shape;
  shape.size[dim] = count;
  LK_TRY(lk_tensor_zeros(&shape, (*x)->dtype, (*x)->storage->device, &zeros));
  return lk_cat(&(lk_tensor_list){(lk_tensor *[]){*x, zeros}, 2}, dim, x);
}

/* Kernels pad both sides alike, as cuDNN must. An odd total leaves a last line of zeros to join to `x`. */
static lk_status pad_to_same_size(lk_axis *axis, int dim, lk_tensor **x) {
  LK_REQUIRE(axis->stride == 1, "padding = \"same\" needs a stride of 1, got %lld", (long long)axis->stride);
  int64_t total = (axis->taps - 1) * axis->dilation;
  axis->padding = total / 2;
  LK_TRY(lk_size_check("padding", axis->padding, 0));
  return append_zeros(x, dim, total % 2);
}

/* `x` is the output of the convolution whose input is wanted. A dilation lets output_padding reach a whole
 * stride, and that convolution then has further outputs, which are zeros. */
static lk_status spread(lk_axis *axis, int64_t output_padding, int dim, lk_tensor **x) {
  LK_REQUIRE(output_padding < LK_MAX(axis->stride, axis->dilation),
             "output_padding must be less than the stride or the dilation, got %lld with %lld and %lld",
             (long long)output_padding, (long long)axis->stride, (long long)axis->dilation);
  axis->input = lk_axis_position(axis, lk_tensor_size(*x, dim) - 1, axis->taps - 1) + 1 - axis->padding +
                output_padding;
  axis->output = lk_tensor_size(*x, dim) + output_padding / axis->stride;
  return axis->input < 1 || axis->input > INT32_MAX ? LK_OK
                                                    : append_zeros(x, dim, output_padding / axis->stride);
}

/* Finds the nth axis. This may give `x` more lines. */
static lk_status find_axis(const lk_convolution_options *options, int nth, const lk_tensor *weight,
                           lk_tensor **x, lk_axis *axis) {
  int dim = 2 + nth;
  *axis = (lk_axis){.taps = lk_tensor_size(weight, dim),
                    .stride = options->stride[nth],
                    .padding = options->padding[nth],
                    .dilation = options->dilation[nth]};
  if (options->transposed) return spread(axis, options->output_padding[nth], dim, x);
  if (options->same) LK_TRY(pad_to_same_size(axis, dim, x));
  return lk_axis_slide(axis, *x, dim, wordings[options->axes].lines[nth], false);
}

lk_status lk_conv(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, const lk_convolution_options *options,
                  lk_tensor **out) {
  int count = options->axes;
  LK_TRY(check_tensors(x, weight, bias, options));
  LK_TRY(check_options(weight, options));
  bool batched = lk_tensor_ndim(x) == count + 2;
  LK_AUTO lk_tensor *images = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(batched ? lk_tensor_share(x, &images) : lk_unsqueeze(x, 0, &images));
  lk_axis axes[LK_MOST_AXES] = {LK_UNIT_AXIS, LK_UNIT_AXIS, LK_UNIT_AXIS};
  int64_t result[LK_MOST_AXES] = {0};
  for (int i = 0; i < count; i++) {
    lk_axis *axis = &axes[LK_MOST_AXES - count + i];
    LK_TRY(find_axis(options, i, weight, &images, axis));
    result[i] = options->transposed ? axis->input : axis->output;
  }
  LK_TRY(check_extents("result", result, count));

  lk_convolution_pass pass = {.name = wordings[count].names[options->transposed],
                              .sizes = {lk_tensor_size(images, 0), options->groups,
                                        .inputs = lk_tensor_size(weight, 1),
                                        .outputs = lk_tensor_size(weight, 0) / options->groups, axes[0],
                                        axes[1], axes[2], .axes = count},
                              .written = options->transposed ? LK_CONVOLUTION_INPUT : LK_CONVOLUTION_OUTPUT};
  lk_tensor *given[LK_CONVOLUTION_TENSORS] = {[LK_CONVOLUTION_WEIGHT] = weight, [LK_CONVOLUTION_BIAS] = bias};
  given[options->transposed ? LK_CONVOLUTION_OUTPUT : LK_CONVOLUTION_INPUT] = images;
  LK_TRY(lk_convolve(pass, given, &y));
  return batched ? lk_tensor_move(&y, out) : lk_squeeze(y, &(lk_dims){1, {0}}, out);
}

/* Reads one number, or one for each axis. An argument that was left out stands for `otherwise`. */
static lk_status read_each(const char *name, const lk_value *value, int axes, int64_t otherwise,
                           int64_t *out) {
  int64_t count = value->given ? value->sizes.count : 1;
  LK_REQUIRE(count == 1 || count == axes, "%s must be one number%s, got %lld numbers", name,
             wordings[axes].several, (long long)count);
  for (int i = 0; i < axes; i++) out[i] = value->given ? value->sizes.size[i % count] : otherwise;
  return LK_OK;
}

static lk_status call_plain(int axes, const lk_value *in, lk_results *out) {
  lk_convolution_options options = {axes, .groups = in[6].integer};
  const char *rule = in[4].given ? in[4].sizes.rule : NULL;
  options.same = rule && strcmp(rule, "same") == 0;
  LK_REQUIRE(!rule || options.same || strcmp(rule, "valid") == 0,
             "padding must be one number%s, \"same\" or \"valid\", got \"%s\"", wordings[axes].several, rule);
  LK_TRY(read_each("stride", &in[3], axes, 1, options.stride));
  if (!rule) LK_TRY(read_each("padding", &in[4], axes, 0, options.padding));
  LK_TRY(read_each("dilation", &in[5], axes, 1, options.dilation));
  return lk_conv(in[0].tensor, in[1].tensor, in[2].given ? in[2].tensor : NULL, &options, &out->tensor);
}

static lk_status call_transposed(int axes, const lk_value *in, lk_results *out) {
  lk_convolution_options options = {axes, .transposed = true, .groups = in[6].integer};
  LK_TRY(read_each("stride", &in[3], axes, 1, options.stride));
  LK_TRY(read_each("padding", &in[4], axes, 0, options.padding));
  LK_TRY(read_each("output_padding", &in[5], axes, 0, options.output_padding));
  LK_TRY(read_each("dilation", &in[7], axes, 1, options.dilation));
  return lk_conv(in[0].tensor, in[1].tensor, in[2].given ? in[2].tensor : NULL, &options, &out->tensor);
}

#define CONVOLUTION_OPS(axes, over)                                                                     \
  LK_FUNCTIONAL_OP(                                                                                     \
      conv##axes##d,                                                                                    \
      "tensor x, tensor weight, tensor? bias, sizes? stride, padding? padding, sizes? dilation, "       \
      "integer groups = 1 -> tensor",                                                                   \
      "Slides each filter of weight over " over ". padding may also be \"same\" or \"valid\".") {       \
    return call_plain(axes, in, out);                                                                   \
  }                                                                                                     \
  LK_FUNCTIONAL_OP(                                                                                     \
      conv_transpose##axes##d,                                                                          \
      "tensor x, tensor weight, tensor? bias, sizes? stride, sizes? padding, sizes? output_padding, "   \
      "integer groups = 1, sizes? dilation -> tensor",                                                  \
      "The transpose of conv" #axes "d, which spreads each element of " over " through the filters.") { \
    return call_transposed(axes, in, out);                                                              \
  }

CONVOLUTION_OPS(1, "sequences")
CONVOLUTION_OPS(2, "images")
CONVOLUTION_OPS(3, "volumes")
