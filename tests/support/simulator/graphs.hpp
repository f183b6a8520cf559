/* Stream capture. A stream that is being captured keeps what it is given as nodes, and runs nothing. */
#pragma once

#include "streams.hpp"

#include <cuda_runtime_api.h>
#include <memory>

namespace sim {

/* Where an event was recorded in a capture. */
struct CapturedMarker {
  std::weak_ptr<struct Capture> capture;
  size_t node;
};

bool is_capturing(const Stream *stream);
/* Each launch calls `enqueue` with the stream that the node is to run on. */
void capture_node(Stream *stream, std::function<void(Stream *)> enqueue);
CapturedMarker capture_marker(Stream *stream);
/* A stream that is not being captured joins the marker's capture. */
void capture_wait(Stream *stream, const CapturedMarker &marker);

/* Dies if this thread's mode forbids a call that no replay would repeat. */
void require_safe_for_capture(const char *call);
/* Dies whatever the mode, for a call that would wait for a stream that is being captured. */
void require_no_capture(const char *call);

} // namespace sim
