/* Where CUDA would invalidate a capture, this dies and says why. */
#include "graphs.hpp"

#include "runtime.hpp"
#include "settings.hpp"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

namespace sim {

/* With neither of the last two, it is an event's marker. */
struct Node {
  size_t lane;
  std::function<void(Stream *)> enqueue;
  std::optional<size_t> awaited;
};

struct Capture {
  cudaStreamCaptureMode mode;
  std::vector<Stream *> lanes; /* the first is the one that it began on */
  std::vector<Node> nodes;
};

namespace {

std::shared_ptr<Capture> &active = *new std::shared_ptr<Capture>;
cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

size_t lane_of(const Stream *stream) {
  return (size_t)(std::find(active->lanes.begin(), active->lanes.end(), stream) - active->lanes.begin());
}

/* Whether the first lane, at its end, has waited for all the work of the others. */
bool is_joined(const Capture &capture) {
  std::vector<size_t> awaited_up_to(capture.lanes.size(), 0);
  awaited_up_to[0] = capture.nodes.size();
  for (size_t i = capture.nodes.size(); i-- > 0;) {
    const Node &node = capture.nodes[i];
    bool is_awaited = i < awaited_up_to[node.lane];
    if (node.enqueue && !is_awaited) return false;
    if (!node.awaited || !is_awaited) continue;
    size_t &bound = awaited_up_to[capture.nodes[*node.awaited].lane];
    bound = std::max(bound, *node.awaited + 1);
  }
  return true;
}

/* A graph's branches run on streams of the driver's, which do not order them with the ones they came from. */
Stream *branch_stream(int device, size_t lane) {
  static auto &streams = *new std::map<std::pair<int, size_t>, Stream *>;
  Stream *&stream = streams[{device, lane}];
  return stream ? stream : stream = create_stream(device);
}

} // namespace

bool is_capturing(const Stream *stream) { return active && lane_of(stream) < active->lanes.size(); }

void capture_node(Stream *stream, std::function<void(Stream *)> enqueue) {
  active->nodes.push_back({lane_of(stream), std::move(enqueue), {}});
}

CapturedMarker capture_marker(Stream *stream) {
  active->nodes.push_back({lane_of(stream), nullptr, {}});
  return {active, active->nodes.size() - 1};
}

void capture_wait(Stream *stream, const CapturedMarker &marker) {
  SIM_REQUIRE(active && marker.capture.lock() == active,
              "a stream waited for an event of a capture that has ended");
  if (!is_capturing(stream)) active->lanes.push_back(stream);
  active->nodes.push_back({lane_of(stream), nullptr, marker.node});
}

void require_safe_for_capture(const char *call) {
  SIM_REQUIRE(!active || active->mode == cudaStreamCaptureModeRelaxed ||
                  thread_mode == cudaStreamCaptureModeRelaxed,
              "%s is not permitted while a stream is being captured", call);
}

void require_no_capture(const char *call) {
  SIM_REQUIRE(!active, "%s is not permitted while a stream is being captured", call);
}

} // namespace sim

using namespace sim;

struct CUgraph_st {
  int device;
  std::vector<Node> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Call call;
  require_current(stream, "cudaStreamBeginCapture");
  SIM_REQUIRE(!active, "two captures at once are not simulated");
  trace("cudaStreamBeginCapture");
  active = std::make_shared<Capture>(Capture{mode, {stream}, {}});
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  Call call;
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) {
  Call call;
  SIM_REQUIRE(active && active->lanes[0] == stream, "a capture must end on the stream that it began on");
  SIM_REQUIRE(is_joined(*active), "a capture ended with work on a stream that had not rejoined");
  *out = new CUgraph_st{device_of(stream), std::move(active->nodes)};
  active.reset();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long) {
  Call call;
  *out = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  Call call;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  Call call;
  require_safe_for_capture("cudaGraphExecDestroy");
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  Call call;
  require_current(stream, "cudaGraphLaunch");
  require_no_capture("cudaGraphLaunch");
  SIM_REQUIRE(graph->device == device_of(stream), "a graph was launched on another device than its own");
  trace("cudaGraphLaunch");
  std::vector<Marker> ends;
  for (const Node &node : graph->nodes) {
    Stream *lane = node.lane == 0 ? stream : branch_stream(graph->device, node.lane);
    if (node.enqueue) node.enqueue(lane);
    if (node.awaited) enqueue_wait(lane, ends[*node.awaited]);
    ends.push_back(lane->end());
  }
  return cudaSuccess;
}
