#include "backends/cuda/kernels/launch.cuh"
#include "kernels/multinomial.h"

namespace lk {
namespace {

__global__ void pick_kernel(lk_pick_arguments p) {
  int64_t draw = thread_in_grid();
  if (draw < p.rows * p.count) p.picks[draw] = lk_pick(&p, draw);
}

lk_status pick(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_pick_arguments *)arguments;
  return launch(device, pick_kernel, blocks_for(p.rows * p.count), p);
}
LK_KERNEL("pick", LK_FLOAT64, pick);

} // namespace
} // namespace lk
