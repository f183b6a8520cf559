/* A team of threads reduces each row or column. When there are too few of those to fill the GPU, each is cut
 * into pieces, and a second launch reduces the pieces' results. */
#include "backends/cuda/kernels/columns.cuh"
#include "kernels/formulas/support.h"
#include "tensor/reduce.h"

#include <limits>

namespace lk {
namespace {

constexpr int64_t least_thread_share = 32; /* elements that repay a second launch */

#define SIZE_CASE(dtype, name, size) which == (dtype) ? (size):
__device__ int size_of(lk_dtype which) { return LK_DTYPES(SIZE_CASE) 0; }

template <typename T> struct Sum {
  using Element = T;
  using Partial = Wide<T>;
  static __device__ Partial identity() { return 0; }
  static __device__ Partial of(T value, int64_t) { return value; }
  static __device__ Partial merge(Partial a, Partial b) { return a + b; }
  static __device__ void finish(const lk_reduce_arguments &reduce, int64_t at, Partial sum) {
    ((T *)reduce.output)[at] = reduce.divisor == 1 ? (T)sum : (T)((double)sum / reduce.divisor);
  }
};

struct SumOfBFloat16 : Sum<float> {
  using Element = uint16_t;
  static __device__ Partial of(Element bits, int64_t) { return lk_bfloat16_to_float(bits); }
};

template <typename T> struct Product {
  using Element = T;
  using Partial = Wide<T>;
  static __device__ Partial identity() { return 1; }
  static __device__ Partial of(T value, int64_t) { return value; }
  static __device__ Partial merge(Partial a, Partial b) { return a * b; }
  static __device__ void finish(const lk_reduce_arguments &reduce, int64_t at, Partial product) {
    ((T *)reduce.output)[at] = (T)product;
  }
};

template <typename T, bool greatest> struct Extreme {
  using Element = T;
  struct Partial {
    T value;
    int64_t position;
  };
  static constexpr T highest =
      std::is_integral_v<T> ? std::numeric_limits<T>::max() : std::numeric_limits<T>::infinity();
  static constexpr T lowest = std::is_integral_v<T> ? std::numeric_limits<T>::min() : -highest;

  /* A NaN beats every number, and nothing beats a NaN. */
  static __device__ bool beats(T a, T b) { return !LK_IS_NAN(b) && !(greatest ? a <= b : a >= b); }

  static __device__ Partial identity() { return {greatest ? T{lowest} : T{highest}, INT64_MAX}; }
  static __device__ Partial of(T value, int64_t position) { return {value, position}; }
  static __device__ Partial merge(Partial a, Partial b) {
    bool keeps_a = a.position < b.position ? !beats(b.value, a.value) : beats(a.value, b.value);
    return keeps_a ? a : b;
  }
  static __device__ void finish(const lk_reduce_arguments &reduce, int64_t at, Partial winner) {
    write_element((char *)reduce.output + at * size_of(reduce.dtype), reduce.dtype, winner.value);
    if (reduce.positions) reduce.positions[at] = winner.position;
  }
};

/* This describes the second launch, whose elements are the first one's partial results. */
template <typename Reduction> struct OverPieces : Reduction {
  using Element = typename Reduction::Partial;
  static __device__ Element of(Element partial, int64_t) { return partial; }
};

struct Pass {
  Teams teams;
  int64_t pieces;
  void *partials; /* [pieces, outputs], when there are several pieces */
};

/* If it `widens`, the input has a narrower dtype than the reduction's elements. */
template <typename Element, bool widens>
__device__ Element element_at(const lk_reduce_arguments &reduce, int64_t at) {
  if constexpr (widens)
    return read_element<Element>((const char *)reduce.input + at * size_of(reduce.dtype), reduce.dtype);
  else
    return ((const Element *)reduce.input)[at];
}

template <typename Reduction, bool widens>
__global__ void reduce_kernel(lk_reduce_arguments reduce, Pass pass) {
  using Partial = typename Reduction::Partial;
  int64_t outputs = reduce.outer * reduce.inner, piece = blockIdx.x % pass.pieces;
  int64_t output = pass.teams.team(blockIdx.x / pass.pieces);
  Partial partial = Reduction::identity();
  if (output < outputs) {
    int64_t start = output / reduce.inner * reduce.size * reduce.inner + output % reduce.inner;
    int64_t step = pass.pieces * pass.teams.size;
    for (int64_t i = piece * pass.teams.size + pass.teams.member(); i < reduce.size; i += step) {
      auto element = element_at<typename Reduction::Element, widens>(reduce, start + i * reduce.inner);
      partial = Reduction::merge(partial, Reduction::of(element, i));
    }
  }
  partial = pass.teams.combine(partial, [](Partial a, Partial b) { return Reduction::merge(a, b); });
  if (output >= outputs || pass.teams.member() != 0) return;
  if (pass.pieces == 1)
    Reduction::finish(reduce, output, partial);
  else
    ((Partial *)pass.partials)[piece * outputs + output] = partial;
}

Teams teams_for(const lk_reduce_arguments &reduce) {
  return reduce.inner == 1 ? Teams::for_rows(reduce.size) : Teams::for_columns(reduce.size, reduce.inner);
}

template <typename Reduction, bool widens = false>
lk_status reduce(lk_device *device, const void *arguments) {
  static_assert(enough_blocks * block_threads * sizeof(typename Reduction::Partial) <=
                LK_CUDA_WORKSPACE_BYTES);
  const auto &whole = *(const lk_reduce_arguments *)arguments;
  Teams teams = teams_for(whole);
  int64_t outputs = whole.outer * whole.inner, blocks = teams.blocks_for(outputs);
  int64_t pieces = LK_MAX(1, LK_MIN(enough_blocks / blocks, whole.size / (teams.size * least_thread_share)));
  void *partials = lk_cuda_context_of(device)->workspace;
  LK_TRY(launch(device, reduce_kernel<Reduction, widens>, blocks * pieces, whole,
                Pass{teams, pieces, partials}));
  if (pieces == 1) return LK_OK;

  lk_reduce_arguments rest = {1,        pieces,       outputs,         whole.dtype,
                              partials, whole.output, whole.positions, whole.divisor};
  teams = teams_for(rest);
  return launch(device, reduce_kernel<OverPieces<Reduction>, false>, teams.blocks_for(outputs), rest,
                Pass{teams, 1, nullptr});
}

template <typename T> struct ColumnSums {
  using Value = T;
  static constexpr int sums = 1;
  lk_reduce_arguments reduce;
  lk_dtype dtype;

  __device__ void load(int64_t row, int64_t first, Pack<T> (&terms)[sums]) const {
    terms[0] = (Elements<T>(reduce.input, dtype) + row * reduce.inner).load(first, reduce.inner);
  }
  __device__ void finish(int, int64_t column, double total) const { Sum<T>::finish(reduce, column, total); }
};

/* A large sum down columns, as the gradient of a bias is, reads packs. */
template <typename T> lk_status sum(lk_device *device, lk_dtype dtype, const void *arguments) {
  constexpr int64_t large = 1 << 16;
  const auto &p = *(const lk_reduce_arguments *)arguments;
  if (p.outer == 1 && p.inner % Pack<T>::lanes == 0 && p.size * p.inner >= large)
    return sum_columns(device, ColumnSums<T>{p, dtype}, p.size, p.inner);
  return (dtype == LK_BFLOAT16 ? reduce<SumOfBFloat16> : reduce<Sum<T>>)(device, arguments);
}
template <typename T> constexpr lk_kernel_function product = reduce<Product<T>>;
template <typename T> constexpr lk_kernel_function maximum = reduce<Extreme<T, true>>;
template <typename T> constexpr lk_kernel_function minimum = reduce<Extreme<T, false>>;
LK_CUDA_PACKED_KERNEL("sum", sum);
LK_KERNEL("sum", LK_INT64, reduce<Sum<int64_t>>);
LK_CUDA_NUMERIC_KERNEL("prod", product);
LK_CUDA_NUMERIC_KERNEL("max", maximum);
LK_CUDA_NUMERIC_KERNEL("min", minimum);

template <typename Reduction> constexpr lk_kernel_function widening = reduce<Reduction, true>;
#define WIDENING_KERNELS(dtype, T)                       \
  LK_KERNEL("prod", dtype, widening<Product<T>>);        \
  LK_KERNEL("max", dtype, (widening<Extreme<T, true>>)); \
  LK_KERNEL("min", dtype, (widening<Extreme<T, false>>))
WIDENING_KERNELS(LK_BOOL, int64_t);
WIDENING_KERNELS(LK_UINT8, int64_t);
WIDENING_KERNELS(LK_INT32, int64_t);
WIDENING_KERNELS(LK_FLOAT16, float);
WIDENING_KERNELS(LK_BFLOAT16, float);
LK_KERNEL("sum", LK_BOOL, widening<Sum<int64_t>>);
LK_KERNEL("sum", LK_UINT8, widening<Sum<int64_t>>);
LK_KERNEL("sum", LK_INT32, widening<Sum<int64_t>>);
LK_KERNEL("sum", LK_FLOAT16, widening<Sum<float>>);

} // namespace
} // namespace lk
