#include "grid.hpp"

#include "fibre.hpp"
#include "settings.hpp"

#include <cstring>
#include <deque>
#include <link.h>
#include <sanitizer/asan_interface.h>
#include <vector>

uint3 threadIdx, blockIdx;

namespace sim {
namespace {

/* Counts from a random start, up or down, so that no kernel can lean on one order of threads or blocks. */
struct Order {
  explicit Order(unsigned length) : count(length), start(roll(length)), descends(roll(2)) {}
  unsigned operator[](unsigned i) const {
    return (unsigned)(((uint64_t)start + (descends ? count - i : i)) % count);
  }
  unsigned count, start;
  bool descends;
};

struct Warp {
  std::vector<Fibre *> waiting;
  /* Two sets, since a lane may begin a shuffle while others finish the last. */
  WarpShare lanes[2][warp_threads];
  unsigned shuffles = 0;
};

struct Block {
  const std::function<void()> *kernel = nullptr;
  Order order{1};
  unsigned started = 0, finished = 0;
  Fibre *running = nullptr;
  std::deque<Fibre> fibres;
  std::deque<Fibre *> ready;
  std::vector<Fibre *> waiting;
  Warp warps[most_threads / warp_threads];
};

Block *block;
alignas(1024) char requested[most_requested_bytes];

/* A thread that never waits leaves its fibre to the next, so most kernels make no switch at all. */
void run_threads() {
  for (;; block->running->yield()) {
    for (; block->started < block->order.count; block->finished++) {
      threadIdx.x = block->order[block->started++];
      (*block->kernel)();
    }
  }
}

void run_block(unsigned threads) {
  block->order = Order(threads);
  block->started = block->finished = 0;
  for (size_t used = 0; block->finished < threads; block->running->resume()) {
    if (!block->ready.empty()) {
      block->running = block->ready.front();
      block->ready.pop_front();
      continue;
    }
    SIM_REQUIRE(block->started < threads,
                "%u threads of block %u wait at a barrier that the others never reach",
                threads - block->finished, blockIdx.x);
    if (used == block->fibres.size()) block->fibres.emplace_back(run_threads);
    block->running = &block->fibres[used++];
  }
}

void meet(std::vector<Fibre *> &waiting, unsigned expected) {
  unsigned self = threadIdx.x;
  waiting.push_back(block->running);
  if (waiting.size() == expected) {
    block->ready.insert(block->ready.end(), waiting.begin(), waiting.end());
    waiting.clear();
  }
  block->running->yield();
  threadIdx.x = self;
}

/* __shared__ is thread_local here, and nothing else in this library is. Its thread-local segment is therefore
 * the shared memory of every kernel. */
struct SharedMemory {
  char *start;
  size_t bytes;
};

SharedMemory find_shared_memory() {
  static thread_local char landmark;
  SharedMemory found = {&landmark, 0};
  auto inspect = [](dl_phdr_info *library, size_t, void *data) {
    auto &shared = *static_cast<SharedMemory *>(data);
    for (int i = 0; i < library->dlpi_phnum; i++) {
      const auto &segment = library->dlpi_phdr[i];
      if (segment.p_type != PT_TLS ||
          (uintptr_t)shared.start - (uintptr_t)library->dlpi_tls_data >= segment.p_memsz)
        continue;
      shared = {static_cast<char *>(library->dlpi_tls_data), segment.p_memsz};
      return 1;
    }
    return 0;
  };
  SIM_REQUIRE(dl_iterate_phdr(inspect, &found), "cannot find the kernels' shared memory");
  return found;
}

} // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()> &kernel) {
  if (!block) block = new Block;
  block->kernel = &kernel;
  SharedMemory shared = find_shared_memory();
  ASAN_POISON_MEMORY_REGION(requested, sizeof requested);
  ASAN_UNPOISON_MEMORY_REGION(requested, shared_bytes);
  Order order(blocks);
  for (unsigned i = 0; i < blocks; i++) {
    blockIdx.x = order[i];
    std::memset(shared.start, 0xFF, shared.bytes);
    std::memset(requested, 0xFF, shared_bytes);
    run_block(threads);
  }
}

void *requested_memory() { return requested; }

void block_barrier() { meet(block->waiting, block->order.count); }

const WarpShare *warp_share(const WarpShare &mine) {
  Warp &warp = block->warps[threadIdx.x / warp_threads];
  WarpShare *lanes = warp.lanes[warp.shuffles % 2];
  lanes[threadIdx.x % warp_threads] = mine;
  if (warp.waiting.size() + 1 == warp_threads) warp.shuffles++;
  meet(warp.waiting, warp_threads);
  return lanes;
}

uint32_t warp_shuffle_xor(unsigned mask, uint32_t value, unsigned distance) {
  SIM_REQUIRE(mask == ~0U && distance < warp_threads, "only shuffles within a whole warp are simulated");
  const WarpShare *lanes = warp_share({value});
  return lanes[threadIdx.x % warp_threads ^ distance][0];
}

} // namespace sim
