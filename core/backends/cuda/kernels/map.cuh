/* Each formula has two element-wise kernels. One computes a pack in each thread, where every operand's rows
 * divide into aligned packs. The other computes one element, whatever the strides and dtypes. Joining them
 * would double the first one's registers, and so halve the loads that it keeps in flight. */
#pragma once

#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/pack.cuh"

#include <utility>

namespace lk {

/* Returns whether the bytes of each `count` elements along an operand's rows are dense and aligned to their
 * size, up to 128 bits. */
inline bool has_aligned_runs(const lk_loop &loop, int operand, int64_t count) {
  const lk_loop_operand &x = loop.operand[operand];
  uintptr_t offsets = (uintptr_t)x.data;
  for (int dim = 1; dim < loop.ndim; dim++) offsets |= (uintptr_t)x.stride[dim];
  int64_t size = lk_dtype_size(x.dtype);
  return x.stride[0] == size && offsets % LK_MIN(count * size, pack_alignment) == 0;
}

/* Returns the loop whose elements are the whole runs of `count` in another. */
inline lk_loop in_runs_of(int64_t count, lk_loop loop) {
  loop.numel /= count;
  loop.size[0] /= count;
  for (int i = 0; i < loop.operand_count; i++) loop.operand[i].stride[0] *= count;
  return loop;
}

template <typename T> __device__ T number_of(const lk_loop_operand &x) {
  return x.dtype == LK_FLOAT64 ? convert<T>(x.number.as.real) : (T)x.number.as.integer;
}

/* Eight bools fill a word of 64 bits. */
template <typename T> __host__ __device__ bool is_mask(lk_dtype dtype) {
  return Pack<T>::lanes == sizeof(uint64_t) && dtype == LK_BOOL;
}

template <typename T> __device__ Pack<T> read_pack(const lk_loop &packs, int operand, uint32_t position) {
  const lk_loop_operand &x = packs.operand[operand];
  if (!x.data) return pack_of<T>([number = number_of<T>(x)](int) { return number; });
  const char *at = locate(packs, operand, position);
  if (is_mask<T>(x.dtype))
    return pack_of<T>([mask = *(const uint64_t *)at](int lane) { return (uint8_t)(mask >> 8 * lane) != 0; });
  Elements<T> elements(at, x.dtype);
  return x.stride[0] ? elements.load() : pack_of<T>([value = elements[0]](int) { return value; });
}

template <typename T>
__device__ void write_pack(const lk_loop &packs, uint32_t position, const Pack<T> &pack) {
  char *at = locate(packs, 0, position);
  if (!is_mask<T>(packs.operand[0].dtype)) return Elements<T>(at, packs.operand[0].dtype).store(pack);
  uint64_t mask = 0;
  each_lane<T>([&](int lane) { mask |= (uint64_t)(pack.lane[lane] != 0) << 8 * lane; });
  *(uint64_t *)at = mask;
}

template <typename T, typename Formula, int... input>
__global__ void map_packs_kernel(const __grid_constant__ lk_loop packs) {
  if (thread_in_grid() >= packs.numel) return;
  auto position = (uint32_t)thread_in_grid();
  Pack<T> in[] = {read_pack<T>(packs, input + 1, position)...};
  write_pack(packs, position,
             pack_of<T>([&](int lane) { return Formula::template apply<T>(in[input].lane[lane]...); }));
}

/* All formulas share these two, which keeps the build short. */
template <typename T>
static __device__ __noinline__ T read_at(const lk_loop &loop, int operand, int64_t position) {
  const lk_loop_operand &x = loop.operand[operand];
  return x.data ? read_element<T>(locate(loop, operand, position), x.dtype) : number_of<T>(x);
}

template <typename T>
static __device__ __noinline__ void write_at(const lk_loop &loop, int64_t position, T value) {
  write_element(locate(loop, 0, position), loop.operand[0].dtype, value);
}

template <typename T, typename Formula, int... input>
__global__ void map_elements_kernel(const __grid_constant__ lk_loop loop, int64_t first) {
  int64_t position = first + thread_in_grid();
  if (position < loop.numel)
    write_at(loop, position, Formula::template apply<T>(read_at<T>(loop, input + 1, position)...));
}

struct MapKernels {
  void (*packs)(lk_loop);
  void (*elements)(lk_loop, int64_t);
};

template <typename T> bool divides_into_packs(const lk_loop &loop) {
  constexpr int64_t lanes = Pack<T>::lanes, worth_two_launches = 1 << 12;
  bool ends_early = loop.size[0] % lanes != 0;
  if (loop.numel / lanes > UINT32_MAX || (ends_early && (loop.ndim > 1 || loop.numel < worth_two_launches)))
    return false;
  for (int i = 0; i < loop.operand_count; i++) {
    const lk_loop_operand &x = loop.operand[i];
    bool is_numeric = Elements<T>::can_be(x.dtype), is_repeated = is_numeric && i > 0 && x.stride[0] == 0;
    if (!x.data || is_repeated) continue;
    if (!(is_numeric || is_mask<T>(x.dtype)) || !has_aligned_runs(loop, i, lanes)) return false;
  }
  return true;
}

template <typename T>
__attribute__((noinline)) lk_status launch_map(lk_device *device, MapKernels kernels, const lk_loop &loop) {
  int64_t packs = divides_into_packs<T>(loop) ? loop.numel / Pack<T>::lanes : 0,
          done = packs * Pack<T>::lanes;
  if (packs > 0) LK_TRY(launch(device, kernels.packs, blocks_for(packs), in_runs_of(Pack<T>::lanes, loop)));
  return done < loop.numel ? launch(device, kernels.elements, blocks_for(loop.numel - done), loop, done)
                           : LK_OK;
}

template <typename T, typename Formula, int... input>
MapKernels kernels_of(std::integer_sequence<int, input...>) {
  return {map_packs_kernel<T, Formula, input...>, map_elements_kernel<T, Formula, input...>};
}

/* A Formula has an `arity`, and a function template `apply` of that many arguments. */
template <typename Formula> struct Map {
  template <typename T> static lk_status run(lk_device *device, const void *loop) {
    MapKernels kernels = kernels_of<T, Formula>(std::make_integer_sequence<int, Formula::arity>());
    return launch_map<T>(device, kernels, *(const lk_loop *)loop);
  }
};

} // namespace lk
