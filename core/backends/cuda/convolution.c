/* This file chooses the form in which cuDNN gets a convolution, and falls back on the plain kernel. */
#include "backends/cuda/convolution.h"

#include "backends/cuda/fallback.h"
#include "backends/cuda/self_check.h"
#include "capture/precision.h"
#include "tensor/copy.h"

#include <stdio.h>

#ifdef LK_HAVE_CUDNN

/* cuDNN has other kernels for each dtype, format and number of axes, so each has its own self-check. A
 * variant is a dtype with these bits. */
enum {
  CHANNELS_LAST = LK_KERNEL_DTYPES,
  VOLUMES = 2 * CHANNELS_LAST,
  TF32 = 2 * VOLUMES,
  VARIANTS = 2 * TF32
};

static lk_status try_variant(lk_device *device, int variant, double *error);

static lk_status trusts(lk_device *device, const lk_cudnn_form *form, int axes, bool *trusted) {
  static lk_cuda_self_check checks[VARIANTS];
  static char names[VARIANTS][64];
  int variant = (int)form->dtype | (form->channels_last ? CHANNELS_LAST : 0) | (axes == 3 ? VOLUMES : 0) |
                (form->in_tf32 ? TF32 : 0);
  if (!checks[variant].trial) {
    snprintf(names[variant], sizeof *names, "cuDNN's %s%sconvolution in %s",
             form->channels_last ? "channels-last " : "", axes == 3 ? "3-D " : "",
             form->in_tf32 ? "TF32" : lk_dtype_name(form->dtype));
    checks[variant] = (lk_cuda_self_check){names[variant], form->in_tf32 ? "float32" : "a plain kernel",
                                           try_variant, .variant = variant};
  }
  return lk_cuda_trusts(device, &checks[variant], trusted);
}

/* Leaves `*taken` NULL if cuDNN declines them all. */
static lk_status try_other_forms(lk_device *device, const lk_convolution_arguments *given,
                                 lk_cudnn_form first, const char **taken) {
  const char *moved = first.channels_last ? "on row-major copies" : "on channels-last copies";
  const struct {
    bool moves_channels, uses_list, widens;
    const char *name;
  } retries[] = {{true, false, false, moved},
                 {false, true, false, "with another algorithm"},
                 {true, true, false, moved},
                 {first.channels_last, false, true, "in float32"},
                 {first.channels_last, true, true, "in float32"}};
  for (int i = 0; i < LK_LENGTH(retries) && !*taken; i++) {
    if (retries[i].widens && lk_dtype_size(first.dtype) != 2) break;
    lk_cudnn_form form = {retries[i].widens ? LK_FLOAT32 : first.dtype, first.in_tf32,
                          first.channels_last != retries[i].moves_channels, retries[i].uses_list};
    /* A trial compares the result itself, and the other form's own trial could lead back to this one. */
    bool trusted = lk_cuda_is_in_trial();
    if (!trusted) LK_TRY(trusts(device, &form, given->sizes.axes, &trusted));
    if (!trusted) continue;
    const char *refusal = NULL;
    LK_TRY(lk_cudnn_convolve(device, first.dtype, given, &form, &refusal));
    if (!refusal) *taken = retries[i].name;
  }
  return LK_OK;
}

static lk_status convolve_retrying(lk_device *device, const lk_convolution_arguments *given,
                                   lk_cudnn_form first) {
  static const char *const passes[] = {[LK_CONVOLUTION_INPUT] = "the input's gradient",
                                       [LK_CONVOLUTION_WEIGHT] = "the weight's gradient",
                                       [LK_CONVOLUTION_OUTPUT] = "the output"};
  const char *refusal = NULL, *taken = NULL;
  LK_TRY(lk_cudnn_convolve(device, first.dtype, given, &first, &refusal));
  if (!refusal) return LK_OK;
  lk_status status = try_other_forms(device, given, first, &taken);
  if (status != LK_ERROR_MEMORY) LK_TRY(status); /* The plain kernel needs no copies. */
  if (!taken) LK_TRY(lk_cuda_convolve_by_definition(device, first.dtype, given));
  lk_shape input = lk_convolution_shape_in(&given->sizes, LK_CONVOLUTION_INPUT, given->sizes.axes),
           weight = lk_convolution_shape_in(&given->sizes, LK_CONVOLUTION_WEIGHT, given->sizes.axes);
  lk_cuda_note_fallback(device, LK_LIBRARY_DNN, refusal, taken, "%s of a %s convolution of %s with %s",
                        passes[given->written], lk_dtype_name(first.dtype), LK_SHAPE_TEXT(&input),
                        LK_SHAPE_TEXT(&weight));
  return LK_OK;
}

/* Tries each of the three passes, with groups, and with axes that differ in every way. */
static lk_status try_variant(lk_device *device, int variant, double *error) {
  lk_dtype dtype = (lk_dtype)(variant % CHANNELS_LAST);
  lk_cudnn_form form = {dtype, .in_tf32 = variant & TF32, .channels_last = variant & CHANNELS_LAST};
  lk_axis depth = {.input = 3, .output = 2, .taps = 2, .stride = 1, .padding = 0, .dilation = 1};
  lk_convolution_arguments trial = {
      .sizes = {.batch = 2,
                .groups = 2,
                .inputs = 2,
                .outputs = 3,
                .depth = variant & VOLUMES ? depth : LK_UNIT_AXIS,
                .rows = {.input = 5, .output = 3, .taps = 3, .stride = 2, .padding = 1, .dilation = 1},
                .columns = {.input = 5, .output = 4, .taps = 2, .stride = 1, .padding = 0, .dilation = 1},
                .axes = variant & VOLUMES ? 3 : 2,
                .channels_last = form.channels_last}};
  LK_AUTO_LIST lk_tensor_list tensors = {0};
  LK_TRY(lk_tensor_list_new(LK_CONVOLUTION_ROLES, &tensors));
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) {
    lk_shape shape = lk_convolution_shape(&trial.sizes, role);
    LK_TRY(lk_cuda_sample(&shape, dtype, device, role, &tensors.items[role]));
    trial.data[role] = lk_tensor_data(tensors.items[role]);
  }
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) {
    LK_AUTO lk_tensor *fast = NULL;
    LK_AUTO lk_tensor *plain = NULL;
    LK_TRY(lk_tensor_duplicate(tensors.items[role], dtype, device, &fast));
    LK_TRY(lk_tensor_new_like(fast, &plain));
    lk_convolution_arguments pass = trial;
    pass.written = role;
    pass.data[role] = lk_tensor_data(fast);
    LK_TRY(convolve_retrying(device, &pass, form));
    pass.data[role] = lk_tensor_data(plain);
    LK_TRY(lk_cuda_convolve_by_definition(device, dtype, &pass));
    LK_TRY(lk_cuda_compare(plain, fast, error));
  }
  return LK_OK;
}

static lk_status convolve(lk_device *device, lk_dtype dtype, const lk_convolution_arguments *given) {
  lk_cudnn_form form = {dtype, .channels_last = given->sizes.channels_last};
  lk_precision precision = LK_PRECISION_HIGHEST;
  bool trusted = false;
  if (dtype == LK_FLOAT32) LK_TRY(lk_precision_get(LK_LIBRARY_DNN, &precision));
  LK_TRY(trusts(device, &form, given->sizes.axes, &trusted));
  if (!trusted) {
    lk_library_fallbacks[LK_LIBRARY_DNN].plain++;
    return lk_cuda_convolve_by_definition(device, dtype, given);
  }
  form.in_tf32 = precision != LK_PRECISION_HIGHEST;
  if (form.in_tf32) LK_TRY(trusts(device, &form, given->sizes.axes, &form.in_tf32));
  return convolve_retrying(device, given, form);
}

#else

static lk_status convolve(lk_device *device, lk_dtype dtype, const lk_convolution_arguments *given) {
  (void)device, (void)dtype, (void)given;
  return LK_FAIL(LK_ERROR_DEVICE, "convolution on a GPU needs cuDNN, and Lockstep was built without it; set "
                                  "CUDNN_HOME to the folder that has include/cudnn.h, and build again");
}

#endif

#define CONVOLUTION_KERNEL(function, dtype)                             \
  static lk_status function(lk_device *device, const void *arguments) { \
    return convolve(device, dtype, arguments);                          \
  }                                                                     \
  LK_KERNEL("convolution", dtype, function)

CONVOLUTION_KERNEL(convolve_float16, LK_FLOAT16);
CONVOLUTION_KERNEL(convolve_bfloat16, LK_BFLOAT16);
CONVOLUTION_KERNEL(convolve_float32, LK_FLOAT32);
CONVOLUTION_KERNEL(convolve_float64, LK_FLOAT64);
