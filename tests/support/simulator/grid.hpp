/* Runs a kernel's threads: one block at a time, each thread until it must wait for others. */
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector_types.h>

extern uint3 threadIdx, blockIdx;

namespace sim {

constexpr unsigned most_threads = 1024, warp_threads = 32;

void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &kernel);

/* For a kernel's threads. */
void block_barrier();
uint32_t warp_shuffle_xor(unsigned mask, uint32_t value, unsigned distance);
/* Waits for the whole warp, and gives what each of its threads passed. That lasts until the next call. */
using WarpShare = std::array<uint32_t, 6>;
const WarpShare *warp_share(const WarpShare &mine);

} // namespace sim
