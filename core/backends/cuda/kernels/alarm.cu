#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/fault.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "device/alarm.h"

namespace lk {
namespace {

__global__ void set_kernel(lk_alarm_arguments alarm, lk_cuda_faults faults) {
  if (threadIdx.x == 0 && faults.flags->claimed)
    write_element((char *)alarm.flags, (lk_dtype)alarm.dtype, 1.0F);
}

__global__ void check_kernel(lk_alarm_arguments alarm, int64_t element_bytes, lk_cuda_faults faults) {
  int64_t i = thread_in_grid();
  if (i >= alarm.count) return;
  if (read_element<float>((const char *)alarm.flags + i * element_bytes, (lk_dtype)alarm.dtype) == 0) return;
  faults.flags->braked = 1;
  record_fault(faults, LK_CUDA_ALARM, 0, 0);
}

lk_status set(lk_device *device, const void *arguments) {
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  return launch(device, set_kernel, 1, *(const lk_alarm_arguments *)arguments, faults);
}
LK_KERNEL("alarm_set", LK_FLOAT32, set);

lk_status check(lk_device *device, const void *arguments) {
  const auto &alarm = *(const lk_alarm_arguments *)arguments;
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  return launch(device, check_kernel, blocks_for(alarm.count), alarm,
                (int64_t)lk_dtype_size((lk_dtype)alarm.dtype), faults);
}
LK_KERNEL("alarm_check", LK_FLOAT32, check);

} // namespace
} // namespace lk
