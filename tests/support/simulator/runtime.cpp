/* The calls of the CUDA runtime that the back end makes. None that waits for a stream is here, so using one
 * would keep the plug-in from loading. */
#include "runtime.hpp"

#include "counting.hpp"
#include "graphs.hpp"
#include "grid.hpp"
#include "memory.hpp"
#include "settings.hpp"
#include "streams.hpp"

#include <cstring>
#include <optional>
#include <utility>

using namespace sim;

struct CUevent_st {
  int device;
  Marker marker;
  bool was_queried = false; /* since it was recorded */
  std::optional<CapturedMarker> captured;
};

namespace {

int current;
cudaError_t last_error, crash; /* a crash lasts: the context is lost */

long kernels_queued, kernels_run; /* outside graphs */

cudaError_t fail(cudaError_t error) { return last_error = error; }

void enqueue_copy(cudaStream_t stream, void *to, const void *from, size_t bytes) {
  auto distance = (size_t)std::abs((const char *)to - (const char *)from);
  SIM_REQUIRE(distance >= bytes, "the two sides of a copy overlap");
  counting::Label label("cudaMemcpy", 2 * (int64_t)bytes);
  enqueue_work(stream, [=] { std::memcpy(to, from, bytes); });
}

void enqueue_kernel(cudaStream_t stream, std::function<void()> run) {
  bool counts = !is_capturing(stream);
  kernels_queued += counts;
  enqueue_work(stream, [counts, run = std::move(run)] {
    run();
    kernels_run += counts;
  });
}

void trace_overtaking(cudaStream_t stream) {
  enqueue_work(stream, [earlier = kernels_queued] {
    if (kernels_run < earlier) trace("upload ahead of a kernel");
  });
}

} // namespace

int sim::current_device() { return current; }

void sim::require_current(cudaStream_t stream, const char *call) {
  SIM_REQUIRE(device_of(stream) == current, "%s used a stream of device %d while device %d was current", call,
              device_of(stream), current);
}

void sim::launch(unsigned blocks, unsigned threads, size_t shared_bytes, cudaStream_t stream,
                 std::function<void()> kernel) {
  static long launches;
  Call call;
  require_current(stream, "a launch");
  if (crash != cudaSuccess)
    fail(crash);
  else if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > most_threads ||
           shared_bytes > most_requested_bytes)
    fail(cudaErrorInvalidConfiguration);
  else if (++launches == settings().crashing_kernel)
    enqueue_work(stream, [] { crash = cudaErrorIllegalAddress; });
  else
    enqueue_kernel(stream,
                   [=, kernel = std::move(kernel)] { run_grid(blocks, threads, shared_bytes, kernel); });
}

/* Errors and devices */

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
  case cudaErrorMemoryAllocation: return "out of memory";
  case cudaErrorInvalidConfiguration: return "invalid configuration argument";
  case cudaErrorNoDevice: return "no CUDA-capable device is detected";
  case cudaErrorInvalidDevice: return "invalid device ordinal";
  case cudaErrorNotReady: return "device not ready";
  case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
  default: return "unrecognized error code";
  }
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  if (settings().devices == 0) return fail(cudaErrorNoDevice);
  *count = settings().devices;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= settings().devices) return fail(cudaErrorInvalidDevice);
  current = device;
  return cudaSuccess;
}

/* Memory */

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  Call call;
  *available = memory::available(current);
  *total = settings().device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
  Call call;
  require_safe_for_capture("cudaMalloc");
  trace("cudaMalloc");
  void *data = memory::allocate(current, bytes);
  if (!data) return fail(cudaErrorMemoryAllocation);
  counting::note("cudaMalloc", (int64_t)bytes);
  *out = data;
  return cudaSuccess;
}

cudaError_t cudaFree(void *data) {
  Call call;
  if (!data) return cudaSuccess;
  require_no_capture("cudaFree");
  trace("cudaFree");
  drain(current);
  memory::release(data);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned) {
  Call call;
  require_safe_for_capture("cudaHostAlloc");
  trace("cudaHostAlloc");
  *out = memory::allocate_pinned(bytes);
  return *out ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void *data) {
  Call call;
  require_no_capture("cudaFreeHost");
  drain(current);
  memory::release_pinned(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind direction,
                            cudaStream_t stream) {
  Call call;
  require_current(stream, "cudaMemcpyAsync");
  if (direction == cudaMemcpyDeviceToHost)
    memory::require_pinned(to, bytes);
  else
    memory::require_on_device(current, to, bytes, "a copy's destination");
  if (direction == cudaMemcpyHostToDevice)
    memory::require_pinned(from, bytes);
  else
    memory::require_on_device(current, from, bytes, "a copy's source");
  if (direction == cudaMemcpyHostToDevice && settings().traces && !counting::is_on())
    trace_overtaking(stream);
  if (direction == cudaMemcpyDeviceToHost && counting::is_on()) std::memset(to, 0, bytes);
  enqueue_copy(stream, to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                                cudaStream_t stream) {
  Call call;
  require_current(stream, "cudaMemcpyPeerAsync");
  SIM_REQUIRE(!is_capturing(stream), "cudaMemcpyPeerAsync cannot be captured");
  memory::require_on_device(to_device, to, bytes, "a copy's destination");
  memory::require_on_device(from_device, from, bytes, "a copy's source");
  enqueue_copy(stream, to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *data, int value, size_t bytes, cudaStream_t stream) {
  Call call;
  require_current(stream, "cudaMemsetAsync");
  memory::require_on_device(current, data, bytes, "a memset's destination");
  counting::Label label("cudaMemset", (int64_t)bytes);
  enqueue_work(stream, [=] { std::memset(data, value, bytes); });
  return cudaSuccess;
}

/* Streams and events */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int) {
  Call call;
  SIM_REQUIRE(flags == cudaStreamNonBlocking, "a blocking stream would wait for the default one");
  *out = create_stream(current);
  return cudaSuccess;
}

/* Streams last as long as the process. */
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Call call;
  require_current(stream, "cudaStreamWaitEvent");
  SIM_REQUIRE(event->captured || !is_capturing(stream), "a capture waited for an event from outside it");
  if (event->captured)
    capture_wait(stream, *event->captured);
  else
    enqueue_wait(stream, event->marker);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned) {
  *out = new CUevent_st{current, {}};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Call call;
  SIM_REQUIRE(event->device == device_of(stream),
              "an event of device %d was recorded on a stream of device %d", event->device,
              device_of(stream));
  *event = {event->device, stream->end()};
  if (is_capturing(stream)) event->captured = capture_marker(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Call call;
  require_safe_for_capture("cudaEventQuery");
  SIM_REQUIRE(!event->captured, "an event that was recorded in a capture was queried");
  bool passed = query(event->marker, !std::exchange(event->was_queried, true));
  if (crash != cudaSuccess) return fail(crash);
  return passed ? cudaSuccess : fail(cudaErrorNotReady);
}
