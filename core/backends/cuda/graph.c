#include "backends/cuda/graph.h"

#include "backends/cuda/context.h"

/* What a kernel would queue before itself must stay out of the graph, or each replay would clear the faults
 * of those before it. */
static lk_status prepare_faults(lk_device *device) {
  lk_cuda_faults faults;
  LK_TRY(lk_cuda_faults_resume(device));
  LK_TRY(lk_cuda_faults_arm(device, &faults));
  return lk_cuda_select(device);
}

/* In the global mode, the calls of NCCL's own threads would be restricted too. */
lk_status lk_cuda_graph_begin(lk_device *device) {
  LK_TRY(prepare_faults(device));
  return LK_CUDA_CALL(device, cudaStreamBeginCapture, lk_cuda_compute_stream(device),
                      cudaStreamCaptureModeThreadLocal);
}

/* A step that ends early has not waited for all its collectives. */
static lk_status rejoin(lk_device *device) {
  LK_TRY(lk_cuda_select(device));
  for (size_t i = 0; i < device->group_streams.count; i++) {
    lk_stream *stream = device->group_streams.items[i];
    enum cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
    LK_CUDA_TRY(device, cudaStreamIsCapturing, (cudaStream_t)stream, &state);
    if (state == cudaStreamCaptureStatusActive)
      LK_TRY(lk_stream_follow(device, device->compute, device, stream));
  }
  return LK_OK;
}

lk_status lk_cuda_graph_end(lk_device *device, lk_graph **out) {
  cudaGraph_t graph = NULL;
  cudaGraphExec_t executable = NULL;
  lk_status joined = rejoin(device);
  LK_CUDA_TRY(device, cudaStreamEndCapture, lk_cuda_compute_stream(device), &graph);
  lk_status status = joined;
  /* Without the flag, collectives would lose the priority of their stream. */
  if (status == LK_OK && out) {
    status = LK_CUDA_CALL(device, cudaGraphInstantiateWithFlags, &executable, graph,
                          cudaGraphInstantiateFlagUseNodePriority);
  }
  cudaGraphDestroy(graph);
  if (out) *out = (lk_graph *)executable;
  return status;
}

lk_status lk_cuda_graph_launch(lk_device *device, lk_graph *graph) {
  LK_TRY(prepare_faults(device));
  return LK_CUDA_CALL(device, cudaGraphLaunch, (cudaGraphExec_t)graph, lk_cuda_compute_stream(device));
}

void lk_cuda_graph_destroy(lk_device *device, lk_graph *graph) {
  (void)device;
  cudaGraphExecDestroy((cudaGraphExec_t)graph);
}
