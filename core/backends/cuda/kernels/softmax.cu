#include "backends/cuda/kernels/exponentials.cuh"
#include "backends/cuda/kernels/held_rows.cuh"
#include "kernels/softmax.h"

namespace lk {
namespace {

template <typename T> __global__ void forward_kernel(lk_softmax_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  auto input = Elements<T>(p.input, dtype) + row.first, output = Elements<T>(p.output, dtype) + row.first;
  Exponentials<T> terms = sum_exponentials(teams, input, row.count);
  T norm = (T)(p.logarithm ? log(terms.sum) : 1 / terms.sum);
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> x = input.load(first, row.count);
    output.store(first, row.count, pack_of<T>([&](int lane) {
                   T shifted = x.lane[lane] - terms.maximum;
                   return p.logarithm ? shifted - norm : exp(shifted) * norm;
                 }));
  });
}

/* A row that is held needs one exponential for each element, rather than two. */
template <int held> __global__ void held_forward_kernel(lk_softmax_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  Slots<held> slots(teams, row.count);
  Fetched<held> input;
  input.fetch(slots, p.input, dtype, row.first);
  Pack<float> x[held];
  float maximum = -INFINITY, sum = 0; /* a NaN is passed over in the first, and shows in the second */
  slots.each([&](int slot, int) {
    x[slot] = input[slot];
    each_lane<float>([&](int lane) { maximum = fmaxf(maximum, x[slot].lane[lane]); });
  });
  maximum = teams.combine(maximum, [](float a, float b) { return fmaxf(a, b); });
  slots.each([&](int slot, int) {
    sum += sum_of_lanes<float>([&](int lane) {
      float shifted = x[slot].lane[lane] - maximum, power = expf(shifted);
      x[slot].lane[lane] = p.logarithm ? shifted : power;
      return power;
    });
  });
  sum = teams.sum(sum);
  float factor = p.logarithm ? 1 : 1 / sum, term = p.logarithm ? -logf(sum) : 0;
  slots.each([&](int slot, int column) {
    (Elements<float>(p.output, dtype) + (row.first + column)).store(pack_of<float>([&](int lane) {
      return fmaf(x[slot].lane[lane], factor, term);
    }));
  });
}

template <typename T> __global__ void backward_kernel(lk_softmax_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  auto result = Elements<T>(p.input, dtype) + row.first, grad = Elements<T>(p.grad, dtype) + row.first;
  double share = 0;
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> y = result.load(first, row.count), g = grad.load(first, row.count);
    share +=
        sum_of_lanes<T>([&](int lane) { return p.logarithm ? g.lane[lane] : g.lane[lane] * y.lane[lane]; });
  });
  T sum = (T)teams.sum(share);
  auto output = Elements<T>(p.output, dtype) + row.first;
  each_pack<T>(teams, row.count, [&](int64_t first) {
    Pack<T> y = result.load(first, row.count), g = grad.load(first, row.count);
    Pack<T> slopes = pack_of<T>([&](int lane) {
      return p.logarithm ? g.lane[lane] - exp(y.lane[lane]) * sum : y.lane[lane] * (g.lane[lane] - sum);
    });
    output.store(first, row.count, slopes);
  });
}

template <typename T> lk_status softmax(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_softmax_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.columns);
  auto kernel = p.grad ? backward_kernel<T> : forward_kernel<T>;
  if (!p.grad && std::is_same_v<T, float> && can_hold(p.columns, {p.input, p.output}))
    kernel =
        holds_fewer(teams, p.columns) ? held_forward_kernel<most_held - 1> : held_forward_kernel<most_held>;
  return launch(device, kernel, teams.blocks_for(p.rows), p, dtype, teams);
}
LK_CUDA_PACKED_KERNEL("softmax", softmax);
LK_CUDA_PACKED_KERNEL("softmax_backward", softmax);

} // namespace
} // namespace lk
