#include "streams.hpp"

#include "base/threads.h"
#include "counting.hpp"
#include "graphs.hpp"
#include "memory.hpp"
#include "settings.hpp"

#include <mutex>
#include <vector>

namespace sim {
namespace {

constexpr size_t queue_depth = 1024;
constexpr double patience_seconds = 5e-3;

/* Never destroyed, because the background thread runs until the process ends. */
std::mutex &lock = *new std::mutex;
std::vector<Stream *> &streams = *new std::vector<Stream *>;
uint64_t operations_finished, collectives_queued;

bool step(Stream *stream) {
  if (stream->queue.empty() || !stream->queue.front().attempt()) return false;
  collectives_queued -= stream->queue.front().needs_peers;
  stream->queue.pop_front();
  stream->waits.erase(stream->finished++);
  operations_finished++;
  return true;
}

void run_everything() {
  for (uint64_t before = UINT64_MAX; before != operations_finished;) {
    before = operations_finished;
    for (Stream *stream : streams) step(stream);
  }
}

/* Runs only what the marker needs, and other streams' work before its own. That is the worst order for a
 * missing wait: a collective runs before the kernels that were meant to fill its buffer. */
bool run_until(Marker marker) {
  Stream *stream = marker.stream;
  for (uint64_t from = 0; !marker.has_passed();) {
    auto wait = stream->waits.lower_bound(from);
    if (wait != stream->waits.end() && wait->first < marker.position) {
      from = wait->first + 1;
      if (!run_until(wait->second)) return false;
    } else if (!step(stream)) {
      return false;
    }
  }
  return true;
}

void run_burst() {
  Stream *stream = streams[roll((unsigned)streams.size())];
  for (unsigned left = roll(16); left > 0 && step(stream);) left--;
}

void enqueue(Stream *stream, Operation operation) {
  stream->queue.push_back(std::move(operation));
  if (settings().schedule == Schedule::eager) run_everything();
  if (settings().schedule == Schedule::random && roll(4) == 0) run_burst();
  if (stream->queue.size() > queue_depth) run_until({stream, stream->finished + queue_depth / 2});
}

void capture_or_enqueue(Stream *stream, std::function<void()> work) {
  if (is_capturing(stream))
    return capture_node(stream, [work = std::move(work)](Stream *lane) { capture_or_enqueue(lane, work); });
  enqueue(stream, {[work = std::move(work)] {
            memory::open();
            work();
            return true;
          }});
}

/* A GPU goes on while its host does other things, and peers may be waiting for that. */
void *serve_peers(void *) {
  for (uint64_t seen = 0;; lk_clock_sleep(patience_seconds)) {
    Call call;
    if (collectives_queued > 0 && seen == operations_finished) run_everything();
    seen = operations_finished;
  }
}

} // namespace

Call::Call() { lock.lock(); }

Call::~Call() {
  memory::close();
  lock.unlock();
}

bool Marker::has_passed() const { return !stream || stream->finished >= position; }

Stream *create_stream(int device) { return streams.emplace_back(new Stream{device}); }

int device_of(const Stream *stream) {
  SIM_REQUIRE(stream, "the default stream was used");
  return stream->device;
}

void enqueue_work(Stream *stream, std::function<void()> work) {
  capture_or_enqueue(stream, counting::is_on() ? counting::stand_in() : std::move(work));
}

void enqueue_wait(Stream *stream, Marker marker) {
  stream->waits[stream->end().position] = marker;
  enqueue(stream, {[marker] { return marker.has_passed(); }});
}

void enqueue_collective(Stream *stream, std::function<bool()> attempt) {
  static const lk_status started = lk_thread_start("lk-simulator", serve_peers, nullptr);
  SIM_REQUIRE(started == LK_OK, "%s", lk_error_message());
  collectives_queued++;
  enqueue(stream, {std::move(attempt), true});
}

bool query(Marker marker, bool is_first_glance) {
  if (marker.has_passed()) return true;
  trace("host wait");
  if (settings().schedule == Schedule::eager)
    run_everything();
  else if (settings().schedule == Schedule::random && roll(4) == 0)
    run_burst();
  else if (!is_first_glance)
    run_until(marker);
  return marker.has_passed();
}

std::vector<Marker> ends_of(int device) {
  std::vector<Marker> ends;
  for (Stream *stream : streams) {
    if (stream->device == device) ends.push_back(stream->end());
  }
  return ends;
}

bool try_to_reach(const std::vector<Marker> &markers) {
  bool reached = true;
  for (Marker marker : markers) reached = run_until(marker) && reached;
  return reached;
}

void drain(int device) {
  for (Stream *stream : streams) {
    while (stream->device == device && !run_until(stream->end())) run_everything();
  }
}

} // namespace sim
