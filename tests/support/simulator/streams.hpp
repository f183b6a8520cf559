/* Streams are queues, which the schedule runs as late or as early as CUDA's ordering rules allow. */
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <vector>

struct CUstream_st;

namespace sim {

using Stream = CUstream_st;

/* The first `position` operations of a stream. With no stream it has passed, like an event never recorded. */
struct Marker {
  Stream *stream = nullptr;
  uint64_t position = 0;
  bool has_passed() const;
};

struct Operation {
  std::function<bool()> attempt; /* false while it waits for something */
  bool needs_peers = false;
};

} // namespace sim

struct CUstream_st {
  int device;
  uint64_t finished = 0;
  std::deque<sim::Operation> queue;
  std::map<uint64_t, sim::Marker> waits; /* by position, for the queued operations that are waits */

  sim::Marker end() { return {this, finished + queue.size()}; }
};

namespace sim {

/* Every simulated call holds one of these. It excludes the background thread, and closes device memory
 * afterwards. */
struct Call {
  Call();
  ~Call();
  Call(const Call &) = delete;
};

Stream *create_stream(int device);
/* Dies if it is the default stream, whose implicit ordering would hide a missing wait. */
int device_of(const Stream *stream);

/* Work that touches device memory, and always finishes. */
void enqueue_work(Stream *stream, std::function<void()> work);
void enqueue_wait(Stream *stream, Marker marker);
void enqueue_collective(Stream *stream, std::function<bool()> attempt);

/* The host asks whether a marker has passed, which is what makes work run. Under the lazy schedule a first
 * glance runs nothing, so that code which looks once and does not wait is caught. */
bool query(Marker marker, bool is_first_glance);
/* Marks the present end of each of the device's streams. */
std::vector<Marker> ends_of(int device);
/* Runs what it can of the work before the markers, and says whether all have passed. */
bool try_to_reach(const std::vector<Marker> &markers);
/* Blocks until the device is idle, for ever if a collective is stuck. */
void drain(int device);

} // namespace sim
