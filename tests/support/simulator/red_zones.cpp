/* The allocator tells AddressSanitizer which bytes of a block may be touched. It does so in the host's order,
 * but a kernel runs later, and may rightly use a block that the host has released by then. So here that news
 * joins the compute stream. A graph repeats it with its kernels, which keeps the blocks of its pool right in
 * a replay.
 */
#include "counting.hpp"
#include "device/table.h"
#include "graphs.hpp"
#include "streams.hpp"

#include <memory>
#include <sanitizer/asan_interface.h>
#include <vector>

namespace sim {
namespace {

/* It rides on the last operation, so that the schedule and the host's waits are as they are in other builds.
 */
void do_next(Stream *stream, const std::function<void()> &action) {
  if (stream->queue.empty()) return action();
  struct Riders {
    uint64_t position;
    std::shared_ptr<std::vector<std::function<void()>>> actions;
  };
  static auto &latest = *new std::map<Stream *, Riders>;
  Riders &riders = latest[stream];
  if (riders.position != stream->end().position) {
    riders = {stream->end().position, std::make_shared<std::vector<std::function<void()>>>()};
    auto &attempt = stream->queue.back().attempt;
    attempt = [own = std::move(attempt), actions = riders.actions] {
      if (!own()) return false;
      for (const auto &rider : *actions) rider();
      return true;
    };
  }
  riders.actions->push_back(action);
}

[[maybe_unused]] void expose(lk_device *device, void *data, size_t size, size_t usable, bool is_in_graph) {
  if (counting::is_on()) return;
  Call call;
  auto *stream = reinterpret_cast<Stream *>(device->compute);
  auto action = [=] {
    ASAN_POISON_MEMORY_REGION(data, size);
    ASAN_UNPOISON_MEMORY_REGION(data, usable);
  };
  if (is_in_graph && is_capturing(stream))
    capture_node(stream, [action](Stream *lane) { do_next(lane, action); });
  else
    do_next(stream, action);
}

} // namespace
} // namespace sim

extern "C" {

void __real_lk_device_register(const lk_device_table *table);

void __wrap_lk_device_register(const lk_device_table *table) {
  static lk_device_table copy = *table;
#ifdef __SANITIZE_ADDRESS__
  copy.expose = sim::expose;
#endif
  __real_lk_device_register(&copy);
}
}
