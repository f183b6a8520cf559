/* A team takes a row or, for the gradients of the weight and the bias, a pack of columns. Rows that a team
 * can hold have kernels of their own, in which backward is a single pass. */
#include "backends/cuda/kernels/columns.cuh"
#include "backends/cuda/kernels/held_rows.cuh"
#include "kernels/row_norm.h"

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
  return p.weight ? x * Elements<T>(p.weight).load(first, p.columns) : x;
}

template <typename T> __global__ void forward_kernel(lk_row_norm_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  auto input = Elements<T>(p.input, dtype) + row.first,
       output = Elements<T>(p.output, p.output_dtype) + row.first;
  if (p.addend) {
    auto addend = Elements<T>(p.addend, p.addend_dtype) + row.first, total = Elements<T>(p.sum) + row.first;
    each_pack<T>(teams, row.count, [&](int64_t first) {
      total.store(first, row.count, input.load(first, row.count) + addend.load(first, row.count));
    });
    input = total;
  }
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
    output.store(first, row.count, y + bias);
  });
  if (row.count == 0 || teams.member() != 0) return;
  p.statistics[2 * row.index] = mean;
  p.statistics[2 * row.index + 1] = scale;
}

template <int held, bool adds>
__global__ void held_forward_kernel(lk_row_norm_arguments p, lk_dtype dtype, Teams teams) {
  Row row = Row::of(teams, p.rows, p.columns);
  Slots<held> slots(teams, row.count);
  Fetched<held> input, addend;
  input.fetch(slots, p.input, dtype, row.first);
  if (adds) addend.fetch(slots, p.addend, p.addend_dtype, row.first);
  Pack<float> x[held];
  float sum = 0, share = 1 / (float)p.columns;
  slots.each([&](int slot, int column) {
    x[slot] = adds ? input[slot] + addend[slot] : input[slot];
    if (adds) (Elements<float>(p.sum) + (row.first + column)).store(x[slot]);
    sum += sum_of_lanes<float>([&](int lane) { return x[slot].lane[lane]; });
  });
  float coarse = p.centred ? teams.sum(sum) * share : 0;
  SumPair moments = {0, 0};
  slots.each([&](int slot, int) {
    each_lane<float>([&](int lane) {
      float distance = x[slot].lane[lane] -= coarse;
      moments = {moments.first + distance, fmaf(distance, distance, moments.second)};
    });
  });
  moments = teams.sum(moments);
  float fine = p.centred ? moments.first / (float)p.columns : 0,
        variance = moments.second * share - fine * fine;
  float scale = 1 / sqrtf((variance < 0 ? 0 : variance) + (float)p.eps);
  slots.each([&](int slot, int column) {
    Pack<float> y = pack_of<float>([&](int lane) { return (x[slot].lane[lane] - fine) * scale; });
    if (p.weight) y = y * (Elements<float>(p.weight) + column).load();
    if (p.bias) y = y + (Elements<float>(p.bias) + column).load();
    (Elements<float>(p.output, p.output_dtype) + (row.first + column)).store(y);
  });
  if (row.count == 0 || teams.member() != 0) return;
  p.statistics[2 * row.index] = (double)coarse + fine;
  p.statistics[2 * row.index + 1] = scale;
}

template <typename T> bool can_hold_rows(const lk_row_norm_arguments &p) {
  return std::is_same_v<T, float> &&
         can_hold(p.columns, {p.input, p.weight, p.bias, p.addend, p.grad, p.grad_sum});
}

template <typename T> lk_status row_norm(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_row_norm_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.columns);
  auto kernel = forward_kernel<T>;
  if (can_hold_rows<T>(p) && holds_fewer(teams, p.columns))
    kernel = p.addend ? held_forward_kernel<most_held - 1, true> : held_forward_kernel<most_held - 1, false>;
  else if (can_hold_rows<T>(p))
    kernel = p.addend ? held_forward_kernel<most_held, true> : held_forward_kernel<most_held, false>;
  return launch(device, kernel, teams.blocks_for(p.rows), p, dtype, teams);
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
    if (p.grad_sum) slopes = slopes + (Elements<T>(p.grad_sum) + row.first).load(first, row.count);
    output.store(first, row.count, slopes);
    if (p.grad_addend)
      (Elements<T>(p.grad_addend, p.addend_dtype) + row.first).store(first, row.count, slopes);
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
    terms[weight] = terms[bias] * Normaliser<T>::of_row(p, row)(x);
  }

  __device__ void finish(int sum, int64_t column, double total) const {
    if (T *gradient = (T *)(sum == weight ? p.grad_weight : p.grad_bias)) gradient[column] = (T)total;
  }
};

/* Each team takes many rows in turn, and keeps its share of the parameters' gradients in registers. The block
 * then adds its teams' shares into one piece, as column_kernel would leave it. */
template <int held>
__global__ void __launch_bounds__(block_threads)
    held_backward_kernel(lk_row_norm_arguments p, lk_dtype dtype, Teams teams, Columns columns) {
  using Terms = ParameterGradients<float>;
  Pack<float> totals[Terms::sums][held] = {};
  float share = 1 / (float)p.columns;
  int64_t teams_in_block = block_threads / teams.size;
#pragma unroll 1
  for (int64_t block = blockIdx.x; block * teams_in_block < p.rows; block += columns.pieces) {
    int64_t row = teams.team(block), start = row * p.columns;
    Slots<held> slots(teams, row < p.rows ? p.columns : 0);
    Fetched<held> input, grad, grad_sum;
    input.fetch(slots, p.input, dtype, start);
    grad.fetch(slots, p.grad, p.output_dtype, start);
    if (p.grad_sum) grad_sum.fetch(slots, p.grad_sum, LK_FLOAT32, start);
    auto normalise = Normaliser<float>::of_row(p, row < p.rows ? row : 0);
    Pack<float> normal[held] = {}, g[held] = {};
    SumPair sums = {0, 0};
    slots.each([&](int slot, int column) {
      normal[slot] = normalise(input[slot]);
      g[slot] = grad[slot];
      totals[Terms::weight][slot] = totals[Terms::weight][slot] + g[slot] * normal[slot];
      totals[Terms::bias][slot] = totals[Terms::bias][slot] + g[slot];
      if (p.weight) g[slot] = g[slot] * (Elements<float>(p.weight) + column).load();
      each_lane<float>([&](int lane) {
        sums = {sums.first + g[slot].lane[lane],
                fmaf(g[slot].lane[lane], normal[slot].lane[lane], sums.second)};
      });
    });
    sums = teams.sum(sums);
    float mean = p.centred ? sums.first * share : 0, slope = sums.second * share;
    slots.each([&](int slot, int column) {
      Pack<float> slopes = pack_of<float>([&](int lane) {
        return fmaf(normal[slot].lane[lane], -slope, g[slot].lane[lane] - mean) * normalise.scale;
      });
      if (p.grad_sum) slopes = slopes + grad_sum[slot];
      (Elements<float>(p.grad_input, dtype) + (start + column)).store(slopes);
      if (p.grad_addend) (Elements<float>(p.grad_addend, p.addend_dtype) + (start + column)).store(slopes);
    });
  }
  if (!p.grad_weight && !p.grad_bias) return;

  Teams counterparts = {(int)teams_in_block, teams.size};
#pragma unroll
  for (int sum = 0; sum < Terms::sums; sum++) {
#pragma unroll
    for (int slot = 0; slot < held; slot++) totals[sum][slot] = counterparts.sum(totals[sum][slot]);
    double *piece = columns.partials + (blockIdx.x * Terms::sums + sum) * p.columns;
    Slots<held>(teams, counterparts.member() == 0 ? p.columns : 0).each([&](int slot, int column) {
      each_lane<float>([&](int lane) { piece[column + lane] = totals[sum][slot].lane[lane]; });
    });
  }
}

lk_status held_backward(lk_device *device, lk_dtype dtype, const lk_row_norm_arguments &p, Teams teams) {
  using Terms = ParameterGradients<float>;
  constexpr int64_t most_pieces = 256;
  static_assert(most_pieces * Terms::sums * most_held * block_threads * Pack<float>::lanes * sizeof(double) <=
                LK_CUDA_WORKSPACE_BYTES);
  Columns columns = {p.rows, p.columns, LK_MIN(teams.blocks_for(p.rows), most_pieces), teams,
                     (double *)lk_cuda_context_of(device)->workspace};
  auto kernel =
      holds_fewer(teams, p.columns) ? held_backward_kernel<most_held - 1> : held_backward_kernel<most_held>;
  LK_TRY(launch(device, kernel, columns.pieces, p, dtype, teams, columns));
  return p.grad_weight || p.grad_bias ? add_pieces(device, Terms{p, dtype}, columns) : LK_OK;
}

template <typename T> lk_status row_norm_backward(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_row_norm_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.columns);
  if (p.grad_input && can_hold_rows<T>(p)) return held_backward(device, dtype, p, teams);
  if (p.grad_input)
    LK_TRY(launch(device, input_gradient_kernel<T>, teams.blocks_for(p.rows), p, dtype, teams));
  if (!p.grad_weight && !p.grad_bias) return LK_OK;
  return sum_columns(device, ParameterGradients<T>{p, dtype}, p.rows, p.columns);
}
LK_CUDA_PACKED_KERNEL("row_norm_backward", row_norm_backward);

} // namespace
} // namespace lk
