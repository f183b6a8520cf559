/* Runs a kernel's threads: one block at a time, each thread until it must wait for others. */
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector_types.h>

extern uint3 threadIdx, blockIdx;

namespace sim {

constexpr unsigned most_threads = 1024, warp_threads = 32;
constexpr size_t most_requested_bytes = 99 << 10; /* of shared memory, on the smallest card from sm_80 on */

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()> &kernel);

/* For a kernel's threads. */
void *requested_memory();
void block_barrier();
uint32_t warp_shuffle_xor(unsigned mask, uint32_t value, unsigned distance);
/* Waits for the whole warp, and gives what each of its threads passed. That lasts until the next call. */
using WarpShare = std::array<uint32_t, 6>;
const WarpShare *warp_share(const WarpShare &mine);

} // namespace sim
