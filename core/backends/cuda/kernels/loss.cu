#include "backends/cuda/kernels/exponentials.cuh"
#include "backends/cuda/kernels/fault.cuh"
#include "kernels/loss.h"

namespace lk {
namespace {

__device__ bool counts(const lk_cross_entropy_arguments &p, int64_t target) {
  return target != p.ignore_index && target >= 0 && target < p.classes;
}

template <typename T> __device__ T weight_of(const lk_cross_entropy_arguments &p, int64_t target) {
  return p.weight ? ((const T *)p.weight)[target] : 1;
}

template <typename T>
__global__ void losses_kernel(lk_cross_entropy_arguments p, lk_dtype dtype, Teams teams,
                              lk_cuda_faults faults) {
  int64_t row = teams.team(blockIdx.x), target = row < p.rows ? p.target[row] : p.ignore_index;
  bool counted = counts(p, target);
  auto logits = Elements<T>(p.logits, dtype) + (counted ? row * p.classes : 0);
  Exponentials<T> terms = sum_exponentials(teams, logits, counted ? p.classes : 0);
  T log_sum = (T)log(terms.sum);
  auto loss_of = [&](int64_t i) { return weight_of<T>(p, i) * (log_sum - (logits[i] - terms.maximum)); };
  T loss = counted ? loss_of(target) : 0, mass = counted ? weight_of<T>(p, target) : 0;
  if (p.smoothing > 0) {
    double losses = 0, weights = 0, share = counted ? p.smoothing / (double)p.classes : 0;
    for (int64_t i = teams.member(); counted && i < p.classes; i += teams.size) {
      losses += loss_of(i);
      weights += weight_of<T>(p, i);
    }
    loss = (T)((1 - p.smoothing) * loss + share * teams.sum(losses));
    mass = (T)((1 - p.smoothing) * mass + share * teams.sum(weights));
  }
  if (row >= p.rows || teams.member() != 0) return;

  T *norms = (T *)p.norms + LK_ROW_NORMS * row;
  norms[LK_ROW_MAXIMUM] = terms.maximum;
  norms[LK_ROW_LOG_SUM] = log_sum;
  norms[LK_ROW_MASS] = mass;
  ((T *)p.losses)[row] = loss;
  if (!counted && target != p.ignore_index) record_fault(faults, LK_CUDA_BAD_TARGET, target, p.classes);
}

/* This runs as one block, which is one team. */
template <typename T> __global__ void total_kernel(lk_cross_entropy_arguments p) {
  Teams block = {block_threads, 1};
  double losses = 0, weights = 0;
  for (int64_t row = block.member(); row < p.rows; row += block.size) {
    losses += ((const T *)p.losses)[row];
    if (counts(p, p.target[row])) weights += weight_of<T>(p, p.target[row]);
  }
  losses = block.sum(losses);
  double divisor = p.averages ? block.sum(weights) : 1;
  if (block.member() != 0) return;
  *(T *)p.divisor = (T)divisor;
  *(T *)p.total = (T)(losses / divisor);
}

template <typename T> lk_status cross_entropy(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_cross_entropy_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.classes);
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  if (p.rows > 0) LK_TRY(launch(device, losses_kernel<T>, teams.blocks_for(p.rows), p, dtype, teams, faults));
  return launch(device, total_kernel<T>, 1, p);
}
LK_CUDA_PACKED_KERNEL("cross_entropy", cross_entropy);

template <typename T>
__global__ void backward_kernel(lk_cross_entropy_arguments p, lk_dtype dtype, Teams teams) {
  int64_t row = teams.team(blockIdx.x);
  if (row >= p.rows) return;
  auto logits = Elements<T>(p.logits, dtype) + row * p.classes;
  auto out = Elements<T>(p.grad_logits, dtype) + row * p.classes;
  const T *norms = (const T *)p.norms + LK_ROW_NORMS * row;
  int64_t target = p.target[row];
  if (!counts(p, target)) {
    each_pack<T>(teams, p.classes, [&](int64_t first) { out.store(first, p.classes, {}); });
    return;
  }
  T grad = ((const T *)p.grad)[row * p.grad_stride], divisor = *(const T *)p.divisor;
  T scale = norms[LK_ROW_MASS] * grad / divisor;
  T peak = (T)(1 - p.smoothing) * weight_of<T>(p, target) * grad / divisor;
  T share = (T)(p.smoothing / (double)p.classes) * grad / divisor;
  T maximum = norms[LK_ROW_MAXIMUM], log_sum = norms[LK_ROW_LOG_SUM];
  each_pack<T>(teams, p.classes, [&](int64_t first) {
    Pack<T> x = logits.load(first, p.classes);
    Pack<T> slopes = pack_of<T>([&](int lane) {
      return scale * exp(x.lane[lane] - maximum - log_sum) - (lane == target - first ? peak : 0);
    });
    if (p.smoothing > 0) {
      Pack<T> weights =
          p.weight ? Elements<T>(p.weight).load(first, p.classes) : pack_of<T>([](int) { return 1; });
      each_lane<T>([&](int lane) { slopes.lane[lane] -= share * weights.lane[lane]; });
    }
    out.store(first, p.classes, slopes);
  });
}

template <typename T>
lk_status cross_entropy_backward(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_cross_entropy_arguments *)arguments;
  Teams teams = teams_for_rows<T>(p.classes);
  return p.rows > 0 ? launch(device, backward_kernel<T>, teams.blocks_for(p.rows), p, dtype, teams) : LK_OK;
}
LK_CUDA_PACKED_KERNEL("cross_entropy_backward", cross_entropy_backward);

} // namespace
} // namespace lk
