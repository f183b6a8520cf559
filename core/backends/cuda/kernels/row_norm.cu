/* A team takes a row or, for the gradients of the weight and the bias, a column. */
#include "backends/cuda/kernels/team.cuh"
#include "ops/row_norm_kernel.h"

namespace lk {
namespace {

template <typename T> struct Row {
  int64_t index, first, count;
  const T *x, *weights;

  /* One past the last is empty, because its team must still reach the block's barriers. */
  __device__ Row(const lk_row_norm_arguments &p, int64_t row)
      : index(row < p.rows ? row : 0), first(index * p.columns), count(row < p.rows ? p.columns : 0),
        x((const T *)p.input + first), weights((const T *)p.weight) {}

  __device__ T weight(int64_t i) const { return weights ? weights[i] : 1; }
  __device__ T normal(int64_t i, double centre, double scale) const { return (T)(x[i] - centre) * (T)scale; }
};

template <typename T> __global__ void forward_kernel(lk_row_norm_arguments p, Teams teams) {
  Row<T> row(p, teams.team(blockIdx.x));
  double sum = 0, squares = 0;
  for (int64_t i = teams.member(); p.centred && i < row.count; i += teams.size) sum += row.x[i];
  double centre = teams.sum(sum) / (double)p.columns;
  for (int64_t i = teams.member(); i < row.count; i += teams.size)
    squares += (row.x[i] - centre) * (row.x[i] - centre);
  double scale = 1 / sqrt(teams.sum(squares) / (double)p.columns + p.eps);
  T *y = (T *)p.output + row.first;
  for (int64_t i = teams.member(); i < row.count; i += teams.size)
    y[i] = row.normal(i, centre, scale) * row.weight(i) + (p.bias ? ((const T *)p.bias)[i] : 0);
  if (row.count == 0 || teams.member() != 0) return;
  p.statistics[2 * row.index] = centre;
  p.statistics[2 * row.index + 1] = scale;
}

template <typename T> lk_status row_norm(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_row_norm_arguments *)arguments;
  Teams teams = Teams::for_rows(p.columns);
  return launch(device, forward_kernel<T>, teams.blocks_for(p.rows), p, teams);
}
LK_CUDA_FLOATING_KERNEL("row_norm", row_norm);

template <typename T> __global__ void input_gradient_kernel(lk_row_norm_arguments p, Teams teams) {
  Row<T> row(p, teams.team(blockIdx.x));
  const T *g = (const T *)p.grad + row.first;
  double centre = p.statistics[2 * row.index], scale = p.statistics[2 * row.index + 1], sum = 0, products = 0;
  for (int64_t i = teams.member(); i < row.count; i += teams.size) {
    sum += g[i] * row.weight(i);
    products += g[i] * row.weight(i) * row.normal(i, centre, scale);
  }
  T mean = (T)(teams.sum(p.centred ? sum : 0) / (double)p.columns);
  T slope = (T)(teams.sum(products) / (double)p.columns);
  T *out = (T *)p.grad_input + row.first;
  for (int64_t i = teams.member(); i < row.count; i += teams.size)
    out[i] = (g[i] * row.weight(i) - mean - row.normal(i, centre, scale) * slope) * (T)scale;
}

template <typename T> __global__ void parameter_gradient_kernel(lk_row_norm_arguments p, Teams teams) {
  int64_t column = teams.team(blockIdx.x);
  double sum = 0, products = 0;
  for (int64_t index = teams.member(); column < p.columns && index < p.rows; index += teams.size) {
    Row<T> row(p, index);
    T g = ((const T *)p.grad)[row.first + column];
    sum += g;
    products += g * row.normal(column, p.statistics[2 * index], p.statistics[2 * index + 1]);
  }
  sum = teams.sum(sum);
  products = teams.sum(products);
  if (column >= p.columns || teams.member() != 0) return;
  if (p.grad_weight) ((T *)p.grad_weight)[column] = (T)products;
  if (p.grad_bias) ((T *)p.grad_bias)[column] = (T)sum;
}

template <typename T> lk_status row_norm_backward(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_row_norm_arguments *)arguments;
  Teams rows = Teams::for_rows(p.columns), columns = Teams::for_columns(p.rows, p.columns);
  if (p.grad_input) LK_TRY(launch(device, input_gradient_kernel<T>, rows.blocks_for(p.rows), p, rows));
  if (!p.grad_weight && !p.grad_bias) return LK_OK;
  return launch(device, parameter_gradient_kernel<T>, columns.blocks_for(p.columns), p, columns);
}
LK_CUDA_FLOATING_KERNEL("row_norm_backward", row_norm_backward);

} // namespace
} // namespace lk
