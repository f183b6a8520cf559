/* A stand-in for cuDNN's convolutions: one plain loop, behind the checks that the documentation lists. It
 * also refuses what would cost digits or repeatability on a GPU. */
#include "backends/cuda/cudnn_library.h"
#include "elements.hpp"
#include "memory.hpp"
#include "runtime.hpp"
#include "settings.hpp"
#include "streams.hpp"
#include "wrong.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

using namespace sim;

namespace {

struct Array {
  cudaDataType type = CUDA_R_32F;
  int64_t n = 0, c = 0, h = 0, w = 0;

  int64_t count() const { return n * c * h * w; }
  size_t bytes() const { return (size_t)count() * size_of(type); }
};

} // namespace

struct cudnnContext {
  int device;
  cudaStream_t stream;
};
struct cudnnTensorStruct : Array {};
struct cudnnFilterStruct : Array {};
struct cudnnConvolutionStruct {
  int pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w;
  cudnnDataType_t compute;
  int groups = 1;
  cudnnMathType_t maths = CUDNN_DEFAULT_MATH;
};

namespace {

enum Operand { X, W, Y };

struct Convolution {
  Array arrays[3];
  cudnnConvolutionStruct how;

  /* A little more than the back end keeps when there are groups, so that both kinds of workspace are used. */
  size_t workspace_bytes() const { return how.groups > 1 ? (32 << 20) + 256 : 256; }

  cudnnStatus_t validate() const {
    const auto &[x, w, y] = arrays;
    auto slides = [](int64_t input, int64_t taps, int64_t pad, int64_t stride, int64_t dilation) {
      return 1 + (input + 2 * pad - ((taps - 1) * dilation + 1)) / stride;
    };
    bool fits = x.count() > 0 && x.type == w.type && x.type == y.type && x.n == y.n &&
                x.c == w.c * how.groups && y.c == w.n && w.n % how.groups == 0 &&
                y.h == slides(x.h, w.h, how.pad_h, how.stride_h, how.dilation_h) &&
                y.w == slides(x.w, w.w, how.pad_w, how.stride_w, how.dilation_w);
    if (!fits) return CUDNN_STATUS_BAD_PARAM;
    SIM_REQUIRE(how.compute == (x.type == CUDA_R_64F ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT),
                "a convolution would accumulate in the wrong type");
    return x.n <= settings().most_images ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
  }

  /* Visits the three positions of each product in the forward pass. */
  template <typename Visit> void each_product(Visit visit) const {
    const auto &[x, w, y] = arrays;
    for (int64_t out = 0; out < y.count(); out++) {
      int64_t q = out % y.w, p = out / y.w % y.h, k = out / (y.w * y.h) % y.c, n = out / (y.w * y.h * y.c);
      int64_t first_plane = n * x.c + k / (y.c / how.groups) * w.c;
      for (int64_t r = 0; r < w.h; r++) {
        for (int64_t s = 0; s < w.w; s++) {
          int64_t i = p * how.stride_h - how.pad_h + r * how.dilation_h;
          int64_t j = q * how.stride_w - how.pad_w + s * how.dilation_w;
          if (i < 0 || i >= x.h || j < 0 || j >= x.w) continue;
          for (int64_t c = 0; c < w.c; c++)
            visit({((first_plane + c) * x.h + i) * x.w + j, ((k * w.c + c) * w.h + r) * w.w + s, out});
        }
      }
    }
  }
};

using Pointers = std::array<const void *, 3>;

void compute(const Convolution &convolution, Operand written, Pointers data, double alpha, double beta) {
  cudaDataType type = convolution.arrays[X].type;
  int a = (written + 1) % 3, b = (written + 2) % 3;
  std::vector<double> sums((size_t)convolution.arrays[written].count());
  bool in_tf32 = type == CUDA_R_32F && convolution.how.maths != CUDNN_FMA_MATH;
  auto factor = [&](int operand, int64_t i) {
    double value = load(type, data[operand], i);
    return in_tf32 ? to_tf32(value) : value;
  };
  convolution.each_product(
      [&](std::array<int64_t, 3> at) { sums[(size_t)at[written]] += factor(a, at[a]) * factor(b, at[b]); });
  for (int64_t i = 0; i < (int64_t)sums.size(); i++) {
    double kept = beta != 0 ? beta * load(type, data[written], i) : 0;
    if (is_wrong(Library::dnn) && i == 0) kept = NAN;
    store(type, const_cast<void *>(data[written]), i, alpha * sums[(size_t)i] + kept);
  }
}

cudnnStatus_t measure(const Convolution &convolution, size_t *bytes) {
  *bytes = convolution.workspace_bytes();
  return convolution.validate();
}

cudnnStatus_t run(cudnnHandle_t handle, const Convolution &convolution, Operand written, Pointers data,
                  const void *alpha, const void *beta, void *workspace, size_t workspace_bytes) {
  Call call;
  trace("cudnnConvolution");
  require_current(handle->stream, "a cuDNN convolution");
  SIM_REQUIRE(handle->device == current_device(), "a cuDNN handle was used on another device");
  if (cudnnStatus_t status = convolution.validate()) return status;
  if (workspace_bytes < convolution.workspace_bytes()) return CUDNN_STATUS_BAD_PARAM;
  memory::require_on_device(handle->device, workspace, workspace_bytes, "the workspace");
  for (int i : {X, W, Y}) {
    memory::require_on_device(handle->device, data[i], convolution.arrays[i].bytes(),
                              "a convolution's operand");
    SIM_REQUIRE((uintptr_t)data[i] % 16 == 0, "a convolution's operand is not aligned to 16 bytes");
  }
  cudaDataType scalar = convolution.arrays[X].type == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F;
  enqueue_work(handle->stream, [=, alpha = load(scalar, alpha, 0), beta = load(scalar, beta, 0)] {
    std::memset(workspace, 0xff, 256);
    compute(convolution, written, data, alpha, beta);
  });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t set_array(Array &array, cudnnTensorFormat_t format, cudnnDataType_t type, int n, int c, int h,
                        int w) {
  SIM_REQUIRE(format == CUDNN_TENSOR_NCHW, "tensor format %d is not simulated", format);
  if (n <= 0 || c <= 0 || h <= 0 || w <= 0) return CUDNN_STATUS_BAD_PARAM;
  switch (type) {
  case CUDNN_DATA_HALF: array = {CUDA_R_16F, n, c, h, w}; break;
  case CUDNN_DATA_BFLOAT16: array = {CUDA_R_16BF, n, c, h, w}; break;
  case CUDNN_DATA_FLOAT: array = {CUDA_R_32F, n, c, h, w}; break;
  case CUDNN_DATA_DOUBLE: array = {CUDA_R_64F, n, c, h, w}; break;
  default: die("cuDNN's data type %d is not simulated", type);
  }
  return array.count() > INT32_MAX ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

template <typename Object> cudnnStatus_t create(Object **out) {
  *out = new Object();
  return CUDNN_STATUS_SUCCESS;
}

template <typename Object> cudnnStatus_t destroy(Object *object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

} // namespace

/* In place of the back end's own, which opens NVIDIA's library. */
lk_status lk_cudnn_load(const lk_cudnn_library **out) {
  static lk_cudnn_library l;
  *out = &l;
  if (l.cudnnCreate) return LK_OK;
  l.cudnnGetErrorString = [](auto) { return "the simulated cuDNN refused its arguments"; };
  l.cudnnCreate = [](auto out_handle) {
    *out_handle = new cudnnContext{current_device(), nullptr};
    return CUDNN_STATUS_SUCCESS;
  };
  l.cudnnSetStream = [](auto handle, auto stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
  };
  l.cudnnCreateTensorDescriptor = create;
  l.cudnnCreateFilterDescriptor = create;
  l.cudnnCreateConvolutionDescriptor = create;
  l.cudnnDestroyTensorDescriptor = destroy;
  l.cudnnDestroyFilterDescriptor = destroy;
  l.cudnnDestroyConvolutionDescriptor = destroy;

  l.cudnnSetTensor4dDescriptor = [](auto tensor, auto format, auto type, int n, int c, int h, int w) {
    return set_array(*tensor, format, type, n, c, h, w);
  };
  l.cudnnSetFilter4dDescriptor = [](auto filter, auto type, auto format, int k, int c, int h, int w) {
    return set_array(*filter, format, type, k, c, h, w);
  };
  l.cudnnSetConvolution2dDescriptor = [](auto how, int pad_h, int pad_w, int u, int v, int dilation_h,
                                         int dilation_w, auto mode, auto compute_type) {
    SIM_REQUIRE(mode == CUDNN_CROSS_CORRELATION, "a convolution would flip its kernel");
    *how = {pad_h, pad_w, u, v, dilation_h, dilation_w, compute_type, how->groups, how->maths};
    bool valid = pad_h >= 0 && pad_w >= 0 && u > 0 && v > 0 && dilation_h > 0 && dilation_w > 0;
    return valid ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
  };
  l.cudnnSetConvolutionGroupCount = [](auto how, int groups) {
    how->groups = groups;
    return groups > 0 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
  };
  l.cudnnSetConvolutionMathType = [](auto how, auto maths) {
    how->maths = maths;
    return CUDNN_STATUS_SUCCESS;
  };

  l.cudnnGetConvolutionForwardWorkspaceSize = [](auto, auto x, auto w, auto how, auto y, auto, auto bytes) {
    return measure({{*x, *w, *y}, *how}, bytes);
  };
  l.cudnnGetConvolutionBackwardDataWorkspaceSize = [](auto, auto w, auto y, auto how, auto x, auto,
                                                      auto bytes) {
    return measure({{*x, *w, *y}, *how}, bytes);
  };
  l.cudnnGetConvolutionBackwardFilterWorkspaceSize = [](auto, auto x, auto y, auto how, auto w, auto,
                                                        auto bytes) {
    return measure({{*x, *w, *y}, *how}, bytes);
  };

  l.cudnnConvolutionForward = [](auto handle, auto alpha, auto x, auto x_data, auto w, auto w_data, auto how,
                                 auto, auto workspace, auto bytes, auto beta, auto y, auto y_data) {
    return run(handle, {{*x, *w, *y}, *how}, Y, {x_data, w_data, y_data}, alpha, beta, workspace, bytes);
  };
  l.cudnnConvolutionBackwardData = [](auto handle, auto alpha, auto w, auto w_data, auto y, auto y_data,
                                      auto how, auto algorithm, auto workspace, auto bytes, auto beta, auto x,
                                      auto x_data) {
    SIM_REQUIRE(algorithm != CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, "this algorithm is not deterministic");
    return run(handle, {{*x, *w, *y}, *how}, X, {x_data, w_data, y_data}, alpha, beta, workspace, bytes);
  };
  l.cudnnConvolutionBackwardFilter = [](auto handle, auto alpha, auto x, auto x_data, auto y, auto y_data,
                                        auto how, auto algorithm, auto workspace, auto bytes, auto beta,
                                        auto w, auto w_data) {
    SIM_REQUIRE(algorithm != CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0 &&
                    algorithm != CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3,
                "this algorithm is not deterministic");
    return run(handle, {{*x, *w, *y}, *how}, W, {x_data, w_data, y_data}, alpha, beta, workspace, bytes);
  };
  return LK_OK;
}
