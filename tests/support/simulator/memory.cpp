#include "memory.hpp"

#include "counting.hpp"
#include "settings.hpp"
#include "streams.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

namespace sim::memory {
namespace {

constexpr size_t alignment = 256, guard_bytes = 256;
constexpr size_t most_poisoned = 1 << 20; /* touched pages make opening and closing slower */
constexpr char poison = '\xFF', guard_pattern = '\x5A';

struct Allocation {
  size_t bytes;
  int device;
};
using Allocations = std::map<char *, Allocation, std::less<>>;

/* All devices share one mapping, so that one call opens or closes everything. */
struct Arena {
  char *start = nullptr;
  size_t size = 0, extent = 0; /* mapped, and ever used */
  bool is_open = false;
  Allocations on_devices, pinned;
  std::map<int, size_t> used;
};

size_t footprint(size_t bytes) { return LK_CEIL_DIV(bytes, alignment) * alignment + guard_bytes; }

void check_guard(const char *data, size_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(data, footprint(bytes));
  bool intact =
      std::all_of(data + bytes, data + footprint(bytes), [](char byte) { return byte == guard_pattern; });
  SIM_REQUIRE(intact, "something wrote past the end of a device allocation of %zu bytes", bytes);
}

void check_guards_at_exit();

Arena &arena() {
  static Arena *made = [] {
    auto *fresh = new Arena;
    fresh->size = 2 * settings().device_bytes * (size_t)settings().devices;
    void *start = mmap(nullptr, fresh->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    SIM_REQUIRE(start != MAP_FAILED, "cannot reserve %zu bytes for device memory", fresh->size);
    fresh->start = static_cast<char *>(start);
    if (!counting::is_on()) std::atexit(check_guards_at_exit);
    return fresh;
  }();
  return *made;
}

void check_guards_at_exit() {
  Call call;
  open();
  for (const auto &[data, allocation] : arena().on_devices) check_guard(data, allocation.bytes);
}

void protect(int access) {
  SIM_REQUIRE(mprotect(arena().start, arena().extent, access) == 0, "cannot protect device memory");
}

char *first_gap(size_t length) {
  char *candidate = arena().start;
  for (const auto &[data, allocation] : arena().on_devices) {
    if (candidate + length <= data) break;
    candidate = data + footprint(allocation.bytes);
  }
  return candidate + length <= arena().start + arena().size ? candidate : nullptr;
}

const Allocation *find(const Allocations &allocations, const void *data, size_t bytes) {
  auto after = allocations.upper_bound(static_cast<const char *>(data));
  if (after == allocations.begin()) return nullptr;
  const auto &[start, allocation] = *std::prev(after);
  return static_cast<const char *>(data) + bytes <= start + allocation.bytes ? &allocation : nullptr;
}

} // namespace

void open() {
  if (counting::is_on()) return;
  if (!std::exchange(arena().is_open, true)) protect(PROT_READ | PROT_WRITE);
}

void close() {
  if (std::exchange(arena().is_open, false)) protect(PROT_NONE);
}

size_t available(int device) { return settings().device_bytes - arena().used[device]; }

void *allocate(int device, size_t bytes) {
  char *data = bytes <= available(device) ? first_gap(footprint(bytes)) : nullptr;
  if (!data) return nullptr;
  arena().on_devices[data] = {bytes, device};
  arena().used[device] += bytes;
  if (counting::is_on()) return data;
  close();
  arena().extent = std::max(arena().extent, (size_t)(data - arena().start) + footprint(bytes));
  open();
  ASAN_UNPOISON_MEMORY_REGION(data, footprint(bytes));
  std::memset(data, poison, std::min(bytes, most_poisoned));
  std::memset(data + bytes, guard_pattern, footprint(bytes) - bytes);
  ASAN_POISON_MEMORY_REGION(data + bytes, footprint(bytes) - bytes);
  return data;
}

void release(void *data) {
  auto entry = arena().on_devices.find(static_cast<char *>(data));
  SIM_REQUIRE(entry != arena().on_devices.end(), "cudaFree of %p, which cudaMalloc did not return", data);
  auto [bytes, device] = entry->second;
  arena().used[device] -= bytes;
  arena().on_devices.erase(entry);
  if (counting::is_on()) return counting::note("cudaFree", (int64_t)bytes);
  open();
  check_guard(static_cast<char *>(data), bytes);
  std::memset(data, poison, std::min(bytes, most_poisoned));
  ASAN_POISON_MEMORY_REGION(data, footprint(bytes));
  auto page = (uintptr_t)getpagesize();
  uintptr_t first = LK_CEIL_DIV((uintptr_t)data, page) * page, end = ((uintptr_t)data + bytes) / page * page;
  if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

void *allocate_pinned(size_t bytes) {
  auto *data = static_cast<char *>(std::malloc(bytes));
  if (data) arena().pinned[data] = {bytes, -1};
  return data;
}

void release_pinned(void *data) {
  SIM_REQUIRE(arena().pinned.erase(static_cast<char *>(data)), "cudaFreeHost of %p, which is not pinned",
              data);
  std::free(data);
}

void require_on_device(int device, const void *data, size_t bytes, const char *role) {
  const Allocation *allocation = find(arena().on_devices, data, bytes);
  SIM_REQUIRE(allocation && allocation->device == device,
              "%s (%zu bytes at %p) is not in the memory of device %d", role, bytes, data, device);
}

void require_pinned(const void *data, size_t bytes) {
  SIM_REQUIRE(find(arena().pinned, data, bytes),
              "a copy of %zu bytes at %p is not pinned, and could block the host", bytes, data);
}

} // namespace sim::memory
