#include "backends/cuda/context.h"

#include "capture/capture.h"
#include "job/rank.h"

lk_status lk_cuda_select(const lk_device *device) {
  LK_TRY(lk_capture_note_device(device));
  return LK_CUDA_CALL(device, cudaSetDevice, device->index);
}

lk_status lk_cuda_poll(const lk_device *device, lk_event *event, bool *passed) {
  LK_TRY(lk_capture_refuse("wait for the GPU"));
  LK_TRY(lk_cuda_select(device));
  cudaError_t error = cudaEventQuery((cudaEvent_t)event);
  *passed = error == cudaSuccess;
  if (error != cudaErrorNotReady) return lk_cuda_check(device, "queued work", error);
  cudaGetLastError();
  return LK_OK;
}

void lk_cuda_explain(const lk_device *device, const char *call, const char *reason) {
  lk_error_set("%s failed on %s (rank %d): %s", call, device->name, lk_job_rank(), reason);
}

lk_status lk_cuda_check(const lk_device *device, const char *call, cudaError_t error) {
  if (error == cudaSuccess) return LK_OK;
  cudaGetLastError(); /* or the next launch would be blamed for it */
  lk_cuda_explain(device, call, cudaGetErrorString(error));
  return error == cudaErrorMemoryAllocation ? LK_ERROR_MEMORY : LK_ERROR_DEVICE;
}
