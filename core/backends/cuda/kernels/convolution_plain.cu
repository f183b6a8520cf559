/* Each thread writes one element. */
#include "backends/cuda/convolution.h"
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/convolution_reference.h"

#include <array>

namespace lk {
namespace {

struct Result {
  char *data;
  lk_dtype dtype;
  int64_t element_bytes, count;

  __device__ void write(int64_t at, double value) const {
    write_element(data + at * element_bytes, dtype, value);
  }
};

Result result_of(const lk_convolution_arguments &p, lk_dtype dtype) {
  lk_shape shape = lk_convolution_shape(&p.sizes, p.written);
  return {(char *)p.data[p.written], dtype, lk_dtype_size(dtype), lk_shape_product(&shape, 0, shape.ndim)};
}

/* With the role a constant, the shapes stay in registers. */
template <lk_convolution_role written>
__global__ void definition_kernel(lk_convolution_arguments p, Result result) {
  int64_t at = thread_in_grid();
  p.written = written;
  if (at < result.count) result.write(at, lk_convolution_reference(&p, result.dtype, at));
}

} // namespace
} // namespace lk

lk_status lk_cuda_convolve_by_definition(lk_device *device, lk_dtype dtype,
                                         const lk_convolution_arguments *arguments) {
  lk::Result result = lk::result_of(*arguments, dtype);
  constexpr std::array kernels = {lk::definition_kernel<LK_CONVOLUTION_INPUT>,
                                  lk::definition_kernel<LK_CONVOLUTION_WEIGHT>,
                                  lk::definition_kernel<LK_CONVOLUTION_OUTPUT>};
  return lk::launch(device, kernels[arguments->written], lk::blocks_for(result.count), *arguments, result);
}
