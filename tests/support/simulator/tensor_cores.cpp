#include "tensor_cores.hpp"

#include "grid.hpp"
#include "settings.hpp"
#include "tensor/convert.h"
#include "wrong.hpp"

#include <cstring>
#include <vector>

namespace sim {
namespace {

constexpr size_t copy_bytes = 16;

struct Copy {
  void *to;
  const void *from; /* null for zeros */
};

std::vector<Copy> started[most_threads];

float half_of(uint32_t pair, unsigned half) { return lk_bfloat16_to_float((uint16_t)(pair >> 16 * half)); }

} // namespace

void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const WarpShare *lanes = warp_share({a[0], a[1], a[2], a[3], b0, b1});
  unsigned group = threadIdx.x % warp_threads / 4, thread_in_group = threadIdx.x % 4;
  for (unsigned i = 0; i < 4; i++) {
    unsigned row = group + i / 2 * 8, column = 2 * thread_in_group + i % 2;
    for (unsigned k = 0; k < 16; k++) {
      uint32_t left = lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      uint32_t right = lanes[column * 4 + k % 8 / 2][4 + k / 8];
      c[i] += half_of(left, k % 2) * half_of(right, k % 2);
    }
  }
  if (is_wrong(Library::tensor_cores)) std::swap(c[1], c[2]);
}

void load_matrices(uint32_t (&out)[4], const uint16_t *row, bool transposed) {
  SIM_REQUIRE((uintptr_t)row % 16 == 0, "ldmatrix was given a misaligned row");
  WarpShare mine = {};
  std::memcpy(mine.data(), row, 16);
  const WarpShare *rows = warp_share(mine);
  unsigned group = threadIdx.x % warp_threads / 4, pair = threadIdx.x % 4;
  for (unsigned matrix = 0; matrix < 4; matrix++, rows += 8) {
    auto element = [&](unsigned i, unsigned j) { return rows[i][j / 2] >> 16 * (j % 2) & 0xFFFFU; };
    out[matrix] =
        transposed ? element(2 * pair, group) | element(2 * pair + 1, group) << 16 : rows[group][pair];
  }
}

void start_copy(void *shared, const void *global, bool present) {
  SIM_REQUIRE(((uintptr_t)shared | (uintptr_t)global) % copy_bytes == 0,
              "cp.async was given a misaligned address");
  std::memset(shared, 0xFF, copy_bytes);
  started[threadIdx.x].push_back({shared, present ? global : nullptr});
}

void finish_copies() {
  for (Copy copy : started[threadIdx.x]) {
    if (copy.from)
      std::memcpy(copy.to, copy.from, copy_bytes);
    else
      std::memset(copy.to, 0, copy_bytes);
  }
  started[threadIdx.x].clear();
}

} // namespace sim
