/* This file offers cuDNN one pass of a convolution, in one form. */
#ifdef LK_HAVE_CUDNN
#include "backends/cuda/convolution.h"

#include "backends/cuda/context.h"
#include "backends/cuda/cudnn_library.h"
#include "backends/cuda/fallback.h"
#include "tensor/copy.h"
#include "tensor/format.h"

#define DNN_TRY(call, function, ...) LK_TRY(check(call, #function, (call)->library->function(__VA_ARGS__)))

/* These pass a status of cuDNN's on, since it may be a refusal and no error. */
#define PASS_ON(answer)                                  \
  do {                                                   \
    cudnnStatus_t answer_ = (answer);                    \
    if (answer_ != CUDNN_STATUS_SUCCESS) return answer_; \
  } while (0)
#define ASK(call, function, ...) PASS_ON((call)->library->function(__VA_ARGS__))

enum { MOST_DIMS = 5, MOST_ALGORITHMS = 16 };

typedef struct dnn_call {
  const lk_cudnn_library *library;
  lk_device *device;
  const lk_cudnn_form *form;
  const lk_convolution_arguments *given;
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t input, output;
  cudnnFilterDescriptor_t weight;
  cudnnConvolutionDescriptor_t operation;
  int algorithm; /* Each pass has an enumeration of its own. */
  size_t workspace_bytes;
  lk_block *workspace; /* when the device's own is too small */
} dnn_call;

static void destroy_call(dnn_call *call) {
  if (call->input) call->library->cudnnDestroyTensorDescriptor(call->input);
  if (call->output) call->library->cudnnDestroyTensorDescriptor(call->output);
  if (call->weight) call->library->cudnnDestroyFilterDescriptor(call->weight);
  if (call->operation) call->library->cudnnDestroyConvolutionDescriptor(call->operation);
  if (call->workspace) lk_block_release(call->device, call->workspace);
}

static bool is_out_of_memory(cudnnStatus_t status) {
#if CUDNN_MAJOR >= 9
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) return true;
#endif
  return status == CUDNN_STATUS_ALLOC_FAILED;
}

static lk_status check(const dnn_call *call, const char *function, cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return LK_OK;
  lk_cuda_explain(call->device, function, call->library->cudnnGetErrorString(status));
  return is_out_of_memory(status) ? LK_ERROR_MEMORY : LK_ERROR_DEVICE;
}

/* cuDNN declines with many statuses, such as BAD_PARAM for a dtype that a layout lacks. So any failure but a
 * lack of memory is taken for a refusal. If the device itself has failed, the next launch says so. */
static lk_status read_answer(const dnn_call *call, cudnnStatus_t status, const char **refusal) {
  if (status == CUDNN_STATUS_SUCCESS || is_out_of_memory(status))
    return check(call, "cuDNN's convolution", status);
  cudaGetLastError(); /* or the next launch would be blamed for it */
  *refusal = call->library->cudnnGetErrorString(status);
  return LK_OK;
}

static cudnnDataType_t data_type(lk_dtype dtype) {
  switch (dtype) {
  case LK_FLOAT16: return CUDNN_DATA_HALF;
  case LK_BFLOAT16: return CUDNN_DATA_BFLOAT16;
  case LK_FLOAT32: return CUDNN_DATA_FLOAT;
  default: return CUDNN_DATA_DOUBLE;
  }
}

static lk_status open_handle(dnn_call *call) {
  lk_cuda_context *context = lk_cuda_context_of(call->device);
  LK_TRY(lk_cuda_select(call->device));
  if (!context->dnn) DNN_TRY(call, cudnnCreate, &context->dnn);
  call->handle = context->dnn;
  DNN_TRY(call, cudnnSetStream, call->handle, lk_cuda_compute_stream(call->device));
  return LK_OK;
}

/* Gives a tensor's sizes and strides, and returns their number. */
static int measure(const dnn_call *call, lk_convolution_role role, int *sizes, int *strides) {
  const lk_convolution *c = &call->given->sizes;
  lk_shape shape = lk_convolution_shape_in(c, role, lk_convolution_library_axes(c));
  lk_layout layout = lk_layout_dense_as(&shape, call->form->channels_last);
  for (int dim = 0; dim < shape.ndim; dim++) {
    sizes[dim] = (int)shape.size[dim];
    strides[dim] = (int)layout.stride[dim];
  }
  return shape.ndim;
}

static cudnnStatus_t describe_images(const dnn_call *call, lk_convolution_role role,
                                     cudnnTensorDescriptor_t *out) {
  int sizes[MOST_DIMS], strides[MOST_DIMS], ndim = measure(call, role, sizes, strides);
  ASK(call, cudnnCreateTensorDescriptor, out);
  return call->library->cudnnSetTensorNdDescriptor(*out, data_type(call->form->dtype), ndim, sizes, strides);
}

static cudnnStatus_t describe_weight(dnn_call *call) {
  int sizes[MOST_DIMS], strides[MOST_DIMS], ndim = measure(call, LK_CONVOLUTION_WEIGHT, sizes, strides);
  ASK(call, cudnnCreateFilterDescriptor, &call->weight);
  return call->library->cudnnSetFilterNdDescriptor(
      call->weight, data_type(call->form->dtype),
      call->form->channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW, ndim, sizes);
}

/* Any maths but FMA lets float32 be rounded to TF32. */
static cudnnMathType_t maths_of(const lk_cudnn_form *form) {
  if (lk_dtype_size(form->dtype) == 2 || form->in_tf32) return CUDNN_TENSOR_OP_MATH;
  return form->dtype == LK_FLOAT32 ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
}

static cudnnStatus_t describe_operation(dnn_call *call) {
  const lk_convolution *c = &call->given->sizes;
  int axes = lk_convolution_library_axes(c), padding[MOST_DIMS], stride[MOST_DIMS], dilation[MOST_DIMS];
  for (int i = 0; i < axes; i++) {
    lk_axis axis = lk_convolution_library_axis(c, i);
    padding[i] = (int)axis.padding;
    stride[i] = (int)axis.stride;
    dilation[i] = (int)axis.dilation;
  }
  ASK(call, cudnnCreateConvolutionDescriptor, &call->operation);
  ASK(call, cudnnSetConvolutionNdDescriptor, call->operation, axes, padding, stride, dilation,
      CUDNN_CROSS_CORRELATION, data_type(lk_dtype_widened(call->form->dtype)));
  ASK(call, cudnnSetConvolutionGroupCount, call->operation, (int)c->groups);
  return call->library->cudnnSetConvolutionMathType(call->operation, maths_of(call->form));
}

/* These are deterministic, and lose no digits to a transform. */
static int usual_algorithm(const lk_convolution_arguments *given) {
  const lk_convolution *c = &given->sizes;
  if (given->written == LK_CONVOLUTION_INPUT) return CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
  if (given->written == LK_CONVOLUTION_WEIGHT) return CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;
  bool dilated = (c->depth.dilation | c->rows.dilation | c->columns.dilation) > 1;
  return dilated ? CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM
                 : CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
}

static cudnnStatus_t measure_workspace(dnn_call *c) {
  switch (c->given->written) {
  case LK_CONVOLUTION_INPUT:
    return c->library->cudnnGetConvolutionBackwardDataWorkspaceSize(
        c->handle, c->weight, c->output, c->operation, c->input, c->algorithm, &c->workspace_bytes);
  case LK_CONVOLUTION_WEIGHT:
    return c->library->cudnnGetConvolutionBackwardFilterWorkspaceSize(
        c->handle, c->input, c->output, c->operation, c->weight, c->algorithm, &c->workspace_bytes);
  default:
    return c->library->cudnnGetConvolutionForwardWorkspaceSize(c->handle, c->input, c->weight, c->operation,
                                                               c->output, c->algorithm, &c->workspace_bytes);
  }
}

/* The list comes from a heuristic and not from timing, so every run makes the same choice. An entry's own
 * maths is not adopted, since that could be TF32. */
#define TAKE_FIRST_LISTED(entry_type, function, ...)                                                 \
  do {                                                                                               \
    entry_type listed[MOST_ALGORITHMS];                                                              \
    int count = 0;                                                                                   \
    ASK(c, function, c->handle, __VA_ARGS__, MOST_ALGORITHMS, &count, listed);                       \
    for (int i = 0; i < count; i++) {                                                                \
      if (listed[i].status != CUDNN_STATUS_SUCCESS || listed[i].determinism != CUDNN_DETERMINISTIC)  \
        continue;                                                                                    \
      c->algorithm = (int)listed[i].algo;                                                            \
      if (c->algorithm != usual_algorithm(c->given) && measure_workspace(c) == CUDNN_STATUS_SUCCESS) \
        return CUDNN_STATUS_SUCCESS;                                                                 \
    }                                                                                                \
  } while (0)

static cudnnStatus_t choose_from_list(dnn_call *c) {
  if (c->given->written == LK_CONVOLUTION_INPUT) {
    TAKE_FIRST_LISTED(cudnnConvolutionBwdDataAlgoPerf_t, cudnnGetConvolutionBackwardDataAlgorithm_v7,
                      c->weight, c->output, c->operation, c->input);
  } else if (c->given->written == LK_CONVOLUTION_WEIGHT) {
    TAKE_FIRST_LISTED(cudnnConvolutionBwdFilterAlgoPerf_t, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                      c->input, c->output, c->operation, c->weight);
  } else {
    TAKE_FIRST_LISTED(cudnnConvolutionFwdAlgoPerf_t, cudnnGetConvolutionForwardAlgorithm_v7, c->input,
                      c->weight, c->operation, c->output);
  }
  return CUDNN_STATUS_NOT_SUPPORTED;
}

static cudnnStatus_t plan(dnn_call *call) {
  PASS_ON(describe_images(call, LK_CONVOLUTION_INPUT, &call->input));
  PASS_ON(describe_images(call, LK_CONVOLUTION_OUTPUT, &call->output));
  PASS_ON(describe_weight(call));
  PASS_ON(describe_operation(call));
  call->algorithm = usual_algorithm(call->given);
  return call->form->uses_list ? choose_from_list(call) : measure_workspace(call);
}

static cudnnStatus_t enqueue(const dnn_call *c, lk_tensor *const *tensors) {
  static const double doubles[] = {0, 1};
  static const float floats[] = {0, 1};
  const void *zero = c->form->dtype == LK_FLOAT64 ? (const void *)&doubles[0] : &floats[0];
  const void *one = c->form->dtype == LK_FLOAT64 ? (const void *)&doubles[1] : &floats[1];
  void *x = lk_tensor_data(tensors[LK_CONVOLUTION_INPUT]),
       *w = lk_tensor_data(tensors[LK_CONVOLUTION_WEIGHT]),
       *y = lk_tensor_data(tensors[LK_CONVOLUTION_OUTPUT]);
  void *workspace = c->workspace ? c->workspace->data : lk_cuda_context_of(c->device)->workspace;
  switch (c->given->written) {
  case LK_CONVOLUTION_INPUT:
    return c->library->cudnnConvolutionBackwardData(c->handle, one, c->weight, w, c->output, y, c->operation,
                                                    c->algorithm, workspace, c->workspace_bytes, zero,
                                                    c->input, x);
  case LK_CONVOLUTION_WEIGHT:
    return c->library->cudnnConvolutionBackwardFilter(c->handle, one, c->input, x, c->output, y, c->operation,
                                                      c->algorithm, workspace, c->workspace_bytes, zero,
                                                      c->weight, w);
  default:
    return c->library->cudnnConvolutionForward(c->handle, one, c->input, x, c->weight, w, c->operation,
                                               c->algorithm, workspace, c->workspace_bytes, zero, c->output,
                                               y);
  }
}

static bool fits_int32(const lk_convolution *sizes) {
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) {
    lk_shape shape = lk_convolution_shape(sizes, role);
    if (lk_shape_product(&shape, 0, shape.ndim) > INT32_MAX) return false;
  }
  return true;
}

static lk_status borrow(const dnn_call *call, lk_dtype dtype, lk_convolution_role role, lk_tensor **out) {
  const lk_convolution *sizes = &call->given->sizes;
  lk_shape shape = lk_convolution_shape(sizes, role);
  LK_TRY(lk_cuda_borrow(call->device, call->given->data[role], dtype,
                        lk_layout_dense_as(&shape, sizes->channels_last), out));
  (*out)->wants_channels_last = sizes->channels_last;
  return LK_OK;
}

/* Gives the kernel's own tensor if it is in the form already, and otherwise a new one. */
static lk_status bring_into_form(const dnn_call *call, lk_dtype dtype, lk_convolution_role role,
                                 lk_tensor **out) {
  const lk_cudnn_form *form = call->form;
  LK_TRY(borrow(call, dtype, role, out));
  if (role != call->given->written ||
      (form->dtype == dtype && lk_tensor_is_dense_as(*out, form->channels_last)))
    return lk_tensor_dense_as(*out, form->dtype, form->channels_last, out);
  lk_shape shape = (*out)->layout.shape;
  return lk_tensor_new_as(&shape, form->dtype, call->device, form->channels_last, out);
}

/* Adds the bias, and copies the result to where the kernel's caller wants it. */
static lk_status finish(const dnn_call *call, lk_dtype dtype, lk_tensor *result) {
  const lk_convolution_arguments *given = call->given;
  LK_AUTO lk_tensor *other = NULL;
  if (given->bias) {
    lk_shape column = {4, {lk_tensor_size(result, 1), 1, 1, 1}};
    LK_TRY(lk_cuda_borrow(call->device, given->bias, dtype, lk_layout_contiguous(&column), &other));
    LK_TRY(lk_tensor_add(result, other));
  }
  if (lk_tensor_data(result) == given->data[given->written]) return LK_OK;
  LK_TRY(borrow(call, dtype, given->written, &other));
  return lk_tensor_copy(other, result);
}

lk_status lk_cudnn_convolve(lk_device *device, lk_dtype dtype, const lk_convolution_arguments *arguments,
                            const lk_cudnn_form *form, const char **refusal) {
  *refusal = fits_int32(&arguments->sizes) ? NULL : "a tensor's size does not fit 32 bits";
  if (*refusal) return LK_OK;
  __attribute__((cleanup(destroy_call))) dnn_call call = {.device = device, .form = form, .given = arguments};
  LK_TRY(lk_cudnn_load(&call.library));
  LK_TRY(open_handle(&call));
  LK_TRY(read_answer(&call, plan(&call), refusal));
  if (*refusal) return LK_OK;

  LK_AUTO_LIST lk_tensor_list tensors = {0};
  LK_TRY(lk_tensor_list_new(LK_CONVOLUTION_ROLES, &tensors));
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++)
    LK_TRY(bring_into_form(&call, dtype, role, &tensors.items[role]));
  if (call.workspace_bytes > LK_CUDA_WORKSPACE_BYTES)
    LK_TRY(lk_block_acquire(device, call.workspace_bytes, &call.workspace));
  LK_TRY(lk_cuda_select(device)); /* the collector may have freed memory on another */
  LK_TRY(read_answer(&call, enqueue(&call, tensors.items), refusal));
  return *refusal ? LK_OK : finish(&call, dtype, tensors.items[arguments->written]);
}

#endif
