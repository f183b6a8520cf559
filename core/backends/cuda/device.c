/* This is the device table for CUDA. */
#include "backends/cuda/context.h"
#include "backends/cuda/graph.h"
#include "base/heap.h"
#include "capture/capture.h"

static lk_status count_devices(int *count) {
  cudaError_t error = cudaGetDeviceCount(count);
  if (error == cudaSuccess && *count > 0) return LK_OK;
  cudaGetLastError();
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return LK_FAIL(LK_ERROR_DEVICE, "no NVIDIA driver was found, so CUDA cannot run");
  }
  return LK_FAIL(LK_ERROR_DEVICE, "%s (the driver supports CUDA %d.%d, and Lockstep was built with %d.%d)",
                 cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error), driver / 1000,
                 driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

static lk_status equip(lk_device *device, lk_cuda_context *context) {
  size_t available = 0;
  LK_CUDA_TRY(device, cudaMemGetInfo, &available, &device->capacity);
  LK_CUDA_TRY(device, cudaMalloc, &context->workspace, LK_CUDA_WORKSPACE_BYTES);
  LK_TRY(lk_cuda_staging_open(device, &context->staging));
  return lk_cuda_faults_open(device, &context->faults);
}

static lk_status open_device(lk_device *device) {
  LK_TRY(lk_cuda_select(device));
  lk_cuda_context *context = NULL;
  LK_TRY(LK_NEW(context, 1));
  lk_status status = equip(device, context);
  if (status == LK_OK) {
    device->context = context;
    return LK_OK;
  }
  /* A script may try again, once another process has left the GPU. */
  lk_cuda_faults_close(&context->faults);
  lk_cuda_staging_close(&context->staging);
  cudaFree(context->workspace);
  free(context);
  return status;
}

/* Stream capture forbids cudaMalloc, as a replay would not repeat it. A graph's pool needs no repeat. */
static lk_status allocate(lk_device *device, size_t bytes, void **out) {
  enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  LK_TRY(lk_cuda_select(device));
  LK_CUDA_TRY(device, cudaThreadExchangeStreamCaptureMode, &mode);
  lk_status status = LK_CUDA_CALL(device, cudaMalloc, out, bytes);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

/* cudaFree blocks until the device is idle, which behind a stuck collective is never. The watched wait aborts
 * such a collective. Whatever fails here lasts, so the script's next wait reports it. */
static bool release(lk_device *device, void *data, size_t bytes) {
  (void)bytes;
  lk_cuda_context *context = lk_cuda_context_of(device);
  context->withholds_faults = true;
  bool is_idle = lk_device_await_idle(device) == LK_OK;
  context->withholds_faults = false;
  if (is_idle) cudaFree(data);
  return is_idle;
}

static lk_status stream_create(lk_device *device, bool urgent, lk_stream **out) {
  int least = 0, greatest = 0;
  cudaStream_t stream = NULL;
  LK_TRY(lk_cuda_select(device));
  LK_CUDA_TRY(device, cudaDeviceGetStreamPriorityRange, &least, &greatest);
  LK_CUDA_TRY(device, cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking,
              urgent ? greatest : least);
  *out = (lk_stream *)stream;
  return LK_OK;
}

static lk_status stream_wait(lk_device *device, lk_stream *stream, lk_event *event) {
  LK_TRY(lk_cuda_select(device));
  return LK_CUDA_CALL(device, cudaStreamWaitEvent, (cudaStream_t)stream, (cudaEvent_t)event, 0);
}

static lk_status event_create(lk_device *device, lk_event **out) {
  cudaEvent_t event = NULL;
  LK_TRY(lk_cuda_select(device));
  LK_CUDA_TRY(device, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  *out = (lk_event *)event;
  return LK_OK;
}

static void event_destroy(lk_device *device, lk_event *event) {
  (void)device;
  cudaEventDestroy((cudaEvent_t)event);
}

static lk_status event_record(lk_device *device, lk_event *event, lk_stream *stream) {
  LK_TRY(lk_cuda_select(device));
  return LK_CUDA_CALL(device, cudaEventRecord, (cudaEvent_t)event, (cudaStream_t)stream);
}

static lk_status event_peek(lk_device *device, lk_event *event, bool *passed) {
  return lk_cuda_poll(device, event, passed);
}

static lk_status event_query(lk_device *device, lk_event *event, bool *passed) {
  LK_TRY(lk_cuda_poll(device, event, passed));
  lk_cuda_context *context = lk_cuda_context_of(device);
  /* A replay that has been counted must be launched. */
  bool reports = *passed && !context->withholds_faults && !lk_capture_is_launching();
  return reports ? lk_cuda_faults_report(device, &context->faults) : LK_OK;
}

static lk_status copy_from_peer(lk_device *device, void *to, lk_device *peer, const void *from,
                                size_t bytes) {
  LK_TRY(lk_cuda_select(device));
  if (peer == device) { /* which, unlike a copy between peers, a graph can hold */
    return LK_CUDA_CALL(device, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice,
                        lk_cuda_compute_stream(device));
  }
  return LK_CUDA_CALL(device, cudaMemcpyPeerAsync, to, device->index, from, peer->index, bytes,
                      lk_cuda_compute_stream(device));
}

const lk_device_table lk_cuda_table = {.type = LK_DEVICE_CUDA,
                                       .count = count_devices,
                                       .open = open_device,
                                       .allocate = allocate,
                                       .release = release,
                                       .stream_create = stream_create,
                                       .stream_wait = stream_wait,
                                       .event_create = event_create,
                                       .event_destroy = event_destroy,
                                       .event_record = event_record,
                                       .event_query = event_query,
                                       .event_peek = event_peek,
                                       .upload = lk_cuda_upload,
                                       .download = lk_cuda_download,
                                       .copy_from_peer = copy_from_peer,
                                       .graph_begin = lk_cuda_graph_begin,
                                       .graph_end = lk_cuda_graph_end,
                                       .graph_launch = lk_cuda_graph_launch,
                                       .graph_destroy = lk_cuda_graph_destroy};
