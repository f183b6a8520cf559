/* Convolution goes through cuDNN. Each pass always uses the same algorithm, which is deterministic. */
#include "backends/cuda/convolution.h"

#include "backends/cuda/context.h"
#include "backends/cuda/fallback.h"
#include "backends/cuda/self_check.h"
#include "capture/precision.h"
#include "device/memory.h"
#include "tensor/copy.h"

#ifdef LK_HAVE_CUDNN
#include "backends/cuda/cudnn_library.h"

#define DNN_TRY(call, function, ...) LK_TRY(check(call, #function, (call)->library->function(__VA_ARGS__)))

typedef struct dnn_call {
  const lk_cudnn_library *library;
  lk_device *device;
  lk_dtype dtype;
  const lk_convolution_arguments *given;
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t input, output;
  cudnnFilterDescriptor_t weight;
  cudnnConvolutionDescriptor_t operation;
  lk_block *workspace; /* when the device's own is too small */
} dnn_call;

static void destroy_call(dnn_call *call) {
  if (call->input) call->library->cudnnDestroyTensorDescriptor(call->input);
  if (call->output) call->library->cudnnDestroyTensorDescriptor(call->output);
  if (call->weight) call->library->cudnnDestroyFilterDescriptor(call->weight);
  if (call->operation) call->library->cudnnDestroyConvolutionDescriptor(call->operation);
  if (call->workspace) lk_block_release(call->device, call->workspace);
}

static lk_status check(const dnn_call *call, const char *function, cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return LK_OK;
  lk_cuda_explain(call->device, function, call->library->cudnnGetErrorString(status));
  return status == CUDNN_STATUS_ALLOC_FAILED ? LK_ERROR_MEMORY : LK_ERROR_DEVICE;
}

/* cuDNN 9 has a thousand statuses for this, and earlier versions have one. */
static bool is_declined(cudnnStatus_t status) {
  return status == CUDNN_STATUS_NOT_SUPPORTED || status - status % 1000 == CUDNN_STATUS_NOT_SUPPORTED;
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

#define FOUR_SIZES(shape) \
  (int)(shape).size[0], (int)(shape).size[1], (int)(shape).size[2], (int)(shape).size[3]

static lk_status describe_images(const dnn_call *call, lk_convolution_role role,
                                 cudnnTensorDescriptor_t *out) {
  lk_shape shape = lk_convolution_shape(&call->given->sizes, role);
  DNN_TRY(call, cudnnCreateTensorDescriptor, out);
  DNN_TRY(call, cudnnSetTensor4dDescriptor, *out, CUDNN_TENSOR_NCHW, data_type(call->dtype),
          FOUR_SIZES(shape));
  return LK_OK;
}

static lk_status describe(dnn_call *call) {
  const lk_convolution *c = &call->given->sizes;
  lk_shape filters = lk_convolution_shape(c, LK_CONVOLUTION_WEIGHT);
  LK_TRY(describe_images(call, LK_CONVOLUTION_INPUT, &call->input));
  LK_TRY(describe_images(call, LK_CONVOLUTION_OUTPUT, &call->output));
  DNN_TRY(call, cudnnCreateFilterDescriptor, &call->weight);
  DNN_TRY(call, cudnnSetFilter4dDescriptor, call->weight, data_type(call->dtype), CUDNN_TENSOR_NCHW,
          FOUR_SIZES(filters));
  DNN_TRY(call, cudnnCreateConvolutionDescriptor, &call->operation);
  DNN_TRY(call, cudnnSetConvolution2dDescriptor, call->operation, (int)c->rows.padding,
          (int)c->columns.padding, (int)c->rows.stride, (int)c->columns.stride, (int)c->rows.dilation,
          (int)c->columns.dilation, CUDNN_CROSS_CORRELATION, data_type(lk_dtype_widened(call->dtype)));
  DNN_TRY(call, cudnnSetConvolutionGroupCount, call->operation, (int)c->groups);
  /* The default lets float32 be rounded to TF32. */
  lk_precision precision = LK_PRECISION_HIGHEST;
  if (call->dtype == LK_FLOAT32) LK_TRY(lk_precision_get(LK_LIBRARY_DNN, &precision));
  cudnnMathType_t wide_maths =
      call->dtype == LK_FLOAT32 && precision == LK_PRECISION_HIGHEST ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
  DNN_TRY(call, cudnnSetConvolutionMathType, call->operation,
          lk_dtype_size(call->dtype) == 2 ? CUDNN_TENSOR_OP_MATH : wide_maths);
  return LK_OK;
}

static cudnnConvolutionFwdAlgo_t forward_algorithm(const lk_convolution *c) {
  bool dilated = c->rows.dilation > 1 || c->columns.dilation > 1;
  return dilated ? CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM
                 : CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
}

static cudnnStatus_t measure_workspace(const dnn_call *c, size_t *bytes) {
  switch (c->given->written) {
  case LK_CONVOLUTION_INPUT:
    return c->library->cudnnGetConvolutionBackwardDataWorkspaceSize(
        c->handle, c->weight, c->output, c->operation, c->input, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, bytes);
  case LK_CONVOLUTION_WEIGHT:
    return c->library->cudnnGetConvolutionBackwardFilterWorkspaceSize(
        c->handle, c->input, c->output, c->operation, c->weight, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, bytes);
  default:
    return c->library->cudnnGetConvolutionForwardWorkspaceSize(
        c->handle, c->input, c->weight, c->operation, c->output, forward_algorithm(&c->given->sizes), bytes);
  }
}

static cudnnStatus_t enqueue(const dnn_call *c, void *workspace, size_t bytes) {
  static const double doubles[] = {0, 1};
  static const float floats[] = {0, 1};
  const void *zero = c->dtype == LK_FLOAT64 ? (const void *)&doubles[0] : &floats[0];
  const void *one = c->dtype == LK_FLOAT64 ? (const void *)&doubles[1] : &floats[1];
  void *x = c->given->data[LK_CONVOLUTION_INPUT], *w = c->given->data[LK_CONVOLUTION_WEIGHT],
       *y = c->given->data[LK_CONVOLUTION_OUTPUT];
  switch (c->given->written) {
  case LK_CONVOLUTION_INPUT:
    return c->library->cudnnConvolutionBackwardData(c->handle, one, c->weight, w, c->output, y, c->operation,
                                                    CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, workspace, bytes, zero,
                                                    c->input, x);
  case LK_CONVOLUTION_WEIGHT:
    return c->library->cudnnConvolutionBackwardFilter(c->handle, one, c->input, x, c->output, y, c->operation,
                                                      CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, workspace, bytes,
                                                      zero, c->weight, w);
  default:
    return c->library->cudnnConvolutionForward(c->handle, one, c->input, x, c->weight, w, c->operation,
                                               forward_algorithm(&c->given->sizes), workspace, bytes, zero,
                                               c->output, y);
  }
}

static bool fits_int32(const lk_convolution *sizes) {
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++) {
    lk_shape shape = lk_convolution_shape(sizes, role);
    if (lk_shape_product(&shape, 0, shape.ndim) > INT32_MAX) return false;
  }
  return true;
}

static lk_status run_cudnn(lk_device *device, lk_dtype dtype, const lk_convolution_arguments *given) {
  __attribute__((cleanup(destroy_call))) dnn_call call = {.device = device, .dtype = dtype, .given = given};
  LK_TRY(lk_cudnn_load(&call.library));
  LK_TRY(open_handle(&call));
  LK_TRY(describe(&call));

  size_t bytes = 0;
  cudnnStatus_t status = measure_workspace(&call, &bytes);
  if (status == CUDNN_STATUS_SUCCESS) {
    if (bytes > LK_CUDA_WORKSPACE_BYTES) LK_TRY(lk_block_acquire(device, bytes, &call.workspace));
    LK_TRY(lk_cuda_select(device)); /* the collector may have freed memory on another */
    status =
        enqueue(&call, call.workspace ? call.workspace->data : lk_cuda_context_of(device)->workspace, bytes);
  }
  if (is_declined(status)) {
    static const char *const passes[] = {[LK_CONVOLUTION_INPUT] = "the input's gradient",
                                         [LK_CONVOLUTION_WEIGHT] = "the weight's gradient",
                                         [LK_CONVOLUTION_OUTPUT] = "the output"};
    lk_shape input = lk_convolution_shape(&given->sizes, LK_CONVOLUTION_INPUT),
             weight = lk_convolution_shape(&given->sizes, LK_CONVOLUTION_WEIGHT);
    lk_cuda_note_fallback(device, LK_LIBRARY_DNN, call.library->cudnnGetErrorString(status), NULL,
                          "%s of a %s convolution of %s with %s", passes[given->written],
                          lk_dtype_name(dtype), LK_SHAPE_TEXT(&input), LK_SHAPE_TEXT(&weight));
    return lk_cuda_convolve_by_definition(device, dtype, given);
  }
  LK_TRY(check(&call, "cuDNN's convolution", status));
  return given->bias ? lk_cuda_add_convolution_bias(device, dtype, given) : LK_OK;
}

/* Tries each of the three passes, with groups, and with rows and columns that differ in every way. */
static lk_status try_dtype(lk_device *device, int dtype, double *error) {
  lk_convolution_arguments trial = {
      .sizes = {.batch = 2,
                .groups = 2,
                .inputs = 2,
                .outputs = 3,
                .rows = {.input = 5, .output = 3, .taps = 3, .stride = 2, .padding = 1, .dilation = 1},
                .columns = {.input = 5, .output = 4, .taps = 2, .stride = 1, .padding = 0, .dilation = 1}}};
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
    LK_TRY(run_cudnn(device, dtype, &pass));
    pass.data[role] = lk_tensor_data(plain);
    LK_TRY(lk_cuda_convolve_by_definition(device, dtype, &pass));
    LK_TRY(lk_cuda_compare(plain, fast, error));
  }
  return LK_OK;
}

#define CHECK_OF(dtype, name) \
  [dtype] = {"cuDNN's convolution in " name, "a plain kernel", try_dtype, .variant = dtype}

static lk_status convolve(lk_device *device, lk_dtype dtype, const lk_convolution_arguments *given) {
  static lk_cuda_self_check checks[] = {CHECK_OF(LK_FLOAT16, "float16"), CHECK_OF(LK_BFLOAT16, "bfloat16"),
                                        CHECK_OF(LK_FLOAT32, "float32"), CHECK_OF(LK_FLOAT64, "float64")};
  bool trusted = false;
  if (fits_int32(&given->sizes)) LK_TRY(lk_cuda_trusts(device, &checks[dtype], &trusted));
  return (trusted ? run_cudnn : lk_cuda_convolve_by_definition)(device, dtype, given);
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
