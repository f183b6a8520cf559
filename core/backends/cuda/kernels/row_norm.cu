/* A team takes a row or, for the gradients of the weight and the bias, a pack of columns. */
#include "backends/cuda/kernels/columns.cuh"
#include "backends/cuda/kernels/rows.cuh"
#include "ops/row_norm_kernel.h"

namespace lk {
namespace {

/* The centre is subtracted in two parts, so that rounding it to T does not shift a row far from 0. */
template <typename T> struct Centre {
  T coarse, fine;

  __device__ Centre(double centre) : coarse((T)centre), fine((T)(centre - coarse)) {}
  __device__ T distance_to(T x) const { return x - coarse - fine; }
};

template <typename T> struct Normaliser {
  Centre<T> centre;
  T scale;

  static __device__ Normaliser of_row(const lk_row_norm_arguments &p, int64_t row) {
    return {p.statistics[2 * row], (T)p.statistics[2 * row + 1]};
  }

  __device__ Pack<T> operator()(const Pack<T> &x) const {
    return pack_of<T>([&](int lane) { return centre.distance_to(x.lane[lane]) * scale; });
  }
};

template <typename T> __device__ Pack<T> weighted(const lk_row_norm_arguments &p, int64_t first, Pack<T> x) {
  if (!p.weight) return x;
  Pack<T> weight = Elements<T>(p.weight).load(first, p.columns);
  return pack_of<T>([&](int lane) { return x.lane[lane] * weight.lane[lane]; });
}

template <typename T> __global__ void forward_kernel(lk_row_norm_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  auto input = Elements<T>(p.input, dtype) + row.first,
       output = Elements<T>(p.output, p.output_dtype) + row.first;
  double sum = 0, squares = 0;
  each_pack<T>(teams, p.centred ? row.count : 0, [&](int64_t first) {
    for (T x : input.load(first, row.count).lane) sum += x;
  });
  double mean = teams.sum(sum) / (double)p.columns;
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> x = input.load(first, row.count);
    each_lane<T>([&](int lane) {
      if (lane < row.count - first) squares += (x.lane[lane] - mean) * (x.lane[lane] - mean);
    });
  });
  double scale = 1 / sqrt(teams.sum(squares) / (double)p.columns + p.eps);
  Normaliser<T> normalise = {mean, (T)scale};
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> y = weighted(p, first, normalise(input.load(first, row.count)));
    Pack<T> bias = p.bias ? Elements<T>(p.bias).load(first, row.count) : Pack<T>{};
    output.store(first, row.count, pack_of<T>([&](int lane) { return y.lane[lane] + bias.lane[lane]; }));
  });
  if (row.count == 0 || teams.member() != 0) return;
  p.statistics[2 * row.index] = mean;
  p.statistics[2 * row.index + 1] = scale;
}

template <typename T> lk_status row_norm(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_row_norm_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.columns);
  return launch(device, forward_kernel<T>, teams.blocks_for(p.rows), p, dtype, teams);
}
LK_CUDA_PACKED_KERNEL("row_norm", row_norm);

template <typename T>
__global__ void input_gradient_kernel(lk_row_norm_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  auto input = Elements<T>(p.input, dtype) + row.first,
       grad = Elements<T>(p.grad, p.output_dtype) + row.first;
  auto normalise = Normaliser<T>::of_row(p, row.index);
  double sum = 0, products = 0;
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> normal = normalise(input.load(first, row.count, normalise.centre.coarse));
    Pack<T> g = weighted(p, first, grad.load(first, row.count));
    sum += sum_of_lanes<T>([&](int lane) { return g.lane[lane]; });
    products += sum_of_lanes<T>([&](int lane) { return g.lane[lane] * normal.lane[lane]; });
  });
  T mean = (T)(teams.sum(p.centred ? sum : 0) / (double)p.columns);
  T slope = (T)(teams.sum(products) / (double)p.columns);
  auto output = Elements<T>(p.grad_input, dtype) + row.first;
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> normal = normalise(input.load(first, row.count));
    Pack<T> g = weighted(p, first, grad.load(first, row.count));
    Pack<T> slopes = pack_of<T>(
        [&](int lane) { return (g.lane[lane] - mean - normal.lane[lane] * slope) * normalise.scale; });
    output.store(first, row.count, slopes);
  });
}

template <typename T> struct ParameterGradients {
  using Value = T;
  enum { weight, bias, sums };
  lk_row_norm_arguments p;
  lk_dtype dtype;

  __device__ void load(int64_t row, int64_t first, Pack<T> (&terms)[sums]) const {
    Pack<T> x = (Elements<T>(p.input, dtype) + row * p.columns).load(first, p.columns);
    terms[bias] = (Elements<T>(p.grad, p.output_dtype) + row * p.columns).load(first, p.columns);
    Pack<T> normal = Normaliser<T>::of_row(p, row)(x);
    terms[weight] = pack_of<T>([&](int lane) { return terms[bias].lane[lane] * normal.lane[lane]; });
  }

  __device__ void finish(int sum, int64_t column, double total) const {
    if (T *gradient = (T *)(sum == weight ? p.grad_weight : p.grad_bias)) gradient[column] = (T)total;
  }
};

template <typename T> lk_status row_norm_backward(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_row_norm_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.columns);
  if (p.grad_input)
    LK_TRY(launch(device, input_gradient_kernel<T>, teams.blocks_for(p.rows), p, dtype, teams));
  if (!p.grad_weight && !p.grad_bias) return LK_OK;
  return sum_columns(device, ParameterGradients<T>{p, dtype}, p.rows, p.columns);
}
LK_CUDA_PACKED_KERNEL("row_norm_backward", row_norm_backward);

} // namespace
} // namespace lk
