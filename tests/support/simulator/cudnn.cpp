/* A stand-in for cuDNN's convolutions: one plain loop, behind the checks that the documentation lists. It
 * also refuses what would cost digits or repeatability on a GPU. */
#include "backends/cuda/cudnn_library.h"
#include "declines.hpp"
#include "elements.hpp"
#include "memory.hpp"
#include "runtime.hpp"
#include "settings.hpp"
#include "streams.hpp"
#include "wrong.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

using namespace sim;

namespace {

constexpr int axes = 3; /* Images are held as volumes of one layer. */
using Point = std::array<int64_t, axes>;

struct Array {
  cudaDataType type = CUDA_R_32F;
  int ndim = 0;
  int64_t n = 0, c = 0;
  Point size = {1, 1, 1};
  /* With one channel or one point, the two formats are the same. */
  bool may_be_nchw = false, may_be_nhwc = false;

  int64_t volume() const { return size[0] * size[1] * size[2]; }
  int64_t count() const { return n * c * volume(); }
  size_t bytes() const { return (size_t)count() * size_of(type); }
  Point point(int64_t place) const {
    return {place / size[2] / size[1], place / size[2] % size[1], place % size[2]};
  }
  int64_t at(int64_t outer, int64_t channel, int64_t place) const {
    return outer * c * volume() + (may_be_nchw ? channel * volume() + place : place * c + channel);
  }
};

} // namespace

struct cudnnContext {
  int device;
  cudaStream_t stream;
};
struct cudnnTensorStruct : Array {};
struct cudnnFilterStruct : Array {};
struct cudnnConvolutionStruct {
  int axis_count;
  Point padding, stride, dilation;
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
    bool fits = x.count() > 0 && x.type == w.type && x.type == y.type && x.n == y.n &&
                x.c == w.c * how.groups && y.c == w.n && w.n % how.groups == 0;
    for (const Array &array : arrays) fits = fits && array.ndim == how.axis_count + 2;
    for (int i = 0; i < axes; i++) {
      int64_t room = x.size[i] + 2 * how.padding[i] - ((w.size[i] - 1) * how.dilation[i] + 1);
      fits = fits && y.size[i] == 1 + room / how.stride[i];
    }
    SIM_REQUIRE(fits, "a convolution's sizes do not agree");
    SIM_REQUIRE(how.compute == (x.type == CUDA_R_64F ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT),
                "a convolution would accumulate in the wrong type");
    bool is_nchw = x.may_be_nchw && w.may_be_nchw && y.may_be_nchw,
         is_nhwc = x.may_be_nhwc && w.may_be_nhwc && y.may_be_nhwc;
    SIM_REQUIRE(is_nchw || is_nhwc, "a convolution's tensors are in different formats");
    if (declines("16-bit") && size_of(x.type) == 2) return CUDNN_STATUS_BAD_PARAM;
    bool is_taken =
        x.n <= settings().most_images && !(declines("nchw") && !is_nhwc) && !(declines("nhwc") && !is_nchw);
    return is_taken ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
  }

  /* Returns the place in the input that a tap of an output reads, or -1 for padding. */
  int64_t source(Point output, Point tap) const {
    int64_t place = 0;
    for (int i = 0; i < axes; i++) {
      int64_t along = output[i] * how.stride[i] - how.padding[i] + tap[i] * how.dilation[i];
      if (along < 0 || along >= arrays[X].size[i]) return -1;
      place = place * arrays[X].size[i] + along;
    }
    return place;
  }

  /* Visits the three positions of each product in the forward pass. */
  template <typename Visit> void each_product(Visit visit) const {
    const auto &[x, w, y] = arrays;
    for (int64_t out = 0; out < y.volume(); out++) {
      for (int64_t tap = 0; tap < w.volume(); tap++) {
        int64_t in = source(y.point(out), w.point(tap));
        for (int64_t plane = 0; in >= 0 && plane < y.n * y.c; plane++) {
          int64_t n = plane / y.c, k = plane % y.c, first = k / (y.c / how.groups) * w.c;
          for (int64_t c = 0; c < w.c; c++) visit({x.at(n, first + c, in), w.at(k, c, tap), y.at(n, k, out)});
        }
      }
    }
  }
};

/* Each pass's list has one algorithm that is not deterministic or else does not apply, the usual one, and
 * another. */
constexpr int listed_algorithms[3][3] = {
    {CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
     CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT},
    {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
     CUDNN_CONVOLUTION_BWD_FILTER_ALGO_FFT},
    {CUDNN_CONVOLUTION_FWD_ALGO_DIRECT, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
     CUDNN_CONVOLUTION_FWD_ALGO_GEMM}};

cudnnStatus_t validate(const Convolution &convolution, Operand written, int algorithm) {
  if (declines("usual") && algorithm != listed_algorithms[written][2]) return CUDNN_STATUS_NOT_SUPPORTED;
  return convolution.validate();
}

template <typename Entry>
cudnnStatus_t list(const Convolution &convolution, Operand written, int room, int *count, Entry *entries) {
  *count = std::min(room, 3);
  for (int i = 0; i < *count; i++) {
    entries[i] = {};
    entries[i].algo = (decltype(Entry::algo))listed_algorithms[written][i];
    entries[i].status = i == 0 && written == Y ? CUDNN_STATUS_NOT_SUPPORTED : convolution.validate();
    entries[i].determinism = i == 0 && written != Y ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC;
  }
  return CUDNN_STATUS_SUCCESS;
}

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

cudnnStatus_t measure(const Convolution &convolution, Operand written, int algorithm, size_t *bytes) {
  *bytes = convolution.workspace_bytes();
  return declines("late") ? CUDNN_STATUS_SUCCESS : validate(convolution, written, algorithm);
}

cudnnStatus_t run(cudnnHandle_t handle, const Convolution &convolution, Operand written, int algorithm,
                  Pointers data, const void *alpha, const void *beta, void *workspace,
                  size_t workspace_bytes) {
  Call call;
  trace("cudnnConvolution");
  require_current(handle->stream, "a cuDNN convolution");
  SIM_REQUIRE(handle->device == current_device(), "a cuDNN handle was used on another device");
  if (cudnnStatus_t status = validate(convolution, written, algorithm)) return status;
  SIM_REQUIRE(algorithm != listed_algorithms[written][0], "this algorithm should not have been chosen");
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

cudnnStatus_t set_array(Array &array, cudnnDataType_t type, int ndim, const int *sizes) {
  SIM_REQUIRE((ndim == 4 || ndim == 5) && *std::min_element(sizes, sizes + ndim) > 0,
              "a tensor has impossible sizes");
  switch (type) {
  case CUDNN_DATA_HALF: array = {CUDA_R_16F}; break;
  case CUDNN_DATA_BFLOAT16: array = {CUDA_R_16BF}; break;
  case CUDNN_DATA_FLOAT: array = {CUDA_R_32F}; break;
  case CUDNN_DATA_DOUBLE: array = {CUDA_R_64F}; break;
  default: die("cuDNN's data type %d is not simulated", type);
  }
  array.ndim = ndim, array.n = sizes[0], array.c = sizes[1];
  std::copy_backward(sizes + 2, sizes + ndim, array.size.end());
  array.may_be_nchw = array.may_be_nhwc = array.c == 1 || array.volume() == 1;
  return array.count() > INT32_MAX ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

/* Returns whether the dimensions are packed, in an order that is given from the fastest. */
bool is_packed(const int *sizes, const int *strides, int ndim, std::initializer_list<int> order) {
  int64_t expected = 1;
  for (int dim : order) {
    if (dim >= ndim) continue;
    if (strides[dim] != expected) return false;
    expected *= sizes[dim];
  }
  return true;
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

  l.cudnnSetTensorNdDescriptor = [](auto tensor, auto type, int ndim, const int *sizes, const int *strides) {
    cudnnStatus_t status = set_array(*tensor, type, ndim, sizes);
    bool is_nchw = is_packed(sizes, strides, ndim, {4, 3, 2, 1, 0});
    SIM_REQUIRE(is_nchw || is_packed(sizes, strides, ndim, {1, 4, 3, 2, 0}), "a tensor is not packed");
    (is_nchw ? tensor->may_be_nchw : tensor->may_be_nhwc) = true;
    return status;
  };
  l.cudnnSetFilterNdDescriptor = [](auto filter, auto type, auto format, int ndim, const int *sizes) {
    cudnnStatus_t status = set_array(*filter, type, ndim, sizes);
    (format == CUDNN_TENSOR_NCHW ? filter->may_be_nchw : filter->may_be_nhwc) = true;
    return status;
  };
  l.cudnnSetConvolutionNdDescriptor = [](auto how, int count, const int *padding, const int *stride,
                                         const int *dilation, auto mode, auto compute_type) {
    SIM_REQUIRE(mode == CUDNN_CROSS_CORRELATION, "a convolution would flip its kernel");
    SIM_REQUIRE(count == 2 || count == 3, "a convolution has %d axes", count);
    *how = {count, {0, 0, 0}, {1, 1, 1}, {1, 1, 1}, compute_type, how->groups, how->maths};
    for (int i = 0, axis = axes - count; i < count; i++, axis++) {
      SIM_REQUIRE(padding[i] >= 0 && stride[i] > 0 && dilation[i] > 0,
                  "a convolution has an impossible axis");
      how->padding[axis] = padding[i], how->stride[axis] = stride[i], how->dilation[axis] = dilation[i];
    }
    return CUDNN_STATUS_SUCCESS;
  };
  l.cudnnSetConvolutionGroupCount = [](auto how, int groups) {
    how->groups = groups;
    return groups > 0 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
  };
  l.cudnnSetConvolutionMathType = [](auto how, auto maths) {
    how->maths = maths;
    return CUDNN_STATUS_SUCCESS;
  };

  l.cudnnGetConvolutionForwardWorkspaceSize = [](auto, auto x, auto w, auto how, auto y, auto algorithm,
                                                 auto bytes) {
    return measure({{*x, *w, *y}, *how}, Y, algorithm, bytes);
  };
  l.cudnnGetConvolutionBackwardDataWorkspaceSize = [](auto, auto w, auto y, auto how, auto x, auto algorithm,
                                                      auto bytes) {
    return measure({{*x, *w, *y}, *how}, X, algorithm, bytes);
  };
  l.cudnnGetConvolutionBackwardFilterWorkspaceSize = [](auto, auto x, auto y, auto how, auto w,
                                                        auto algorithm, auto bytes) {
    return measure({{*x, *w, *y}, *how}, W, algorithm, bytes);
  };

  l.cudnnGetConvolutionForwardAlgorithm_v7 = [](auto, auto x, auto w, auto how, auto y, int room, int *count,
                                                auto entries) {
    return list({{*x, *w, *y}, *how}, Y, room, count, entries);
  };
  l.cudnnGetConvolutionBackwardDataAlgorithm_v7 = [](auto, auto w, auto y, auto how, auto x, int room,
                                                     int *count, auto entries) {
    return list({{*x, *w, *y}, *how}, X, room, count, entries);
  };
  l.cudnnGetConvolutionBackwardFilterAlgorithm_v7 = [](auto, auto x, auto y, auto how, auto w, int room,
                                                       int *count, auto entries) {
    return list({{*x, *w, *y}, *how}, W, room, count, entries);
  };

  l.cudnnConvolutionForward = [](auto handle, auto alpha, auto x, auto x_data, auto w, auto w_data, auto how,
                                 auto algorithm, auto workspace, auto bytes, auto beta, auto y, auto y_data) {
    return run(handle, {{*x, *w, *y}, *how}, Y, algorithm, {x_data, w_data, y_data}, alpha, beta, workspace,
               bytes);
  };
  l.cudnnConvolutionBackwardData = [](auto handle, auto alpha, auto w, auto w_data, auto y, auto y_data,
                                      auto how, auto algorithm, auto workspace, auto bytes, auto beta, auto x,
                                      auto x_data) {
    SIM_REQUIRE(algorithm != CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, "this algorithm is not deterministic");
    return run(handle, {{*x, *w, *y}, *how}, X, algorithm, {x_data, w_data, y_data}, alpha, beta, workspace,
               bytes);
  };
  l.cudnnConvolutionBackwardFilter = [](auto handle, auto alpha, auto x, auto x_data, auto y, auto y_data,
                                        auto how, auto algorithm, auto workspace, auto bytes, auto beta,
                                        auto w, auto w_data) {
    SIM_REQUIRE(algorithm != CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0 &&
                    algorithm != CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3,
                "this algorithm is not deterministic");
    return run(handle, {{*x, *w, *y}, *how}, W, algorithm, {x_data, w_data, y_data}, alpha, beta, workspace,
               bytes);
  };
  return LK_OK;
}
