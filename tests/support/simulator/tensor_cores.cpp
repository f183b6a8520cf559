#include "tensor_cores.hpp"

#include "grid.hpp"
#include "settings.hpp"
#include "tensor/convert.h"
#include "wrong.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace sim {
namespace {

constexpr size_t copy_bytes = 16;

struct Copy {
  void *to;
  const void *from; /* null for zeros */
};

struct Product {
  float *cells;
  unsigned count;
  float values[32];
};

/* What one thread has started and not waited for, in the batches that it committed. */
template <typename Item> struct Batches {
  std::vector<Item> items;
  std::vector<size_t> ends;

  void commit() { ends.push_back(items.size()); }

  template <typename Finish> void wait(size_t pending, Finish finish) {
    if (ends.size() <= pending) return;
    ends.erase(ends.begin(), ends.end() - (long)pending - 1);
    size_t finished = ends.front();
    ends.erase(ends.begin());
    std::for_each(items.begin(), items.begin() + (long)finished, finish);
    items.erase(items.begin(), items.begin() + (long)finished);
    for (size_t &end : ends) end -= finished;
  }
};

Batches<Copy> copies[most_threads];
Batches<Product> products[most_threads];

/* The 128-byte swizzle is a function of the address: bits 7 to 9 flip bits 4 to 6. */
float swizzled(const uint16_t *corner, unsigned row, unsigned column) {
  auto address = (uintptr_t)(corner + row * 64 + column);
  return lk_bfloat16_to_float(*(const uint16_t *)(address ^ (address >> 3 & 0x70)));
}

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
  copies[threadIdx.x].items.push_back({shared, present ? global : nullptr});
}

void commit_copies() { copies[threadIdx.x].commit(); }

void finish_copies(size_t pending) {
  copies[threadIdx.x].wait(pending, [](Copy copy) {
    if (copy.from)
      std::memcpy(copy.to, copy.from, copy_bytes);
    else
      std::memset(copy.to, 0, copy_bytes);
  });
}

void start_group_product(float *cells, unsigned columns, const uint32_t (&a)[4], const uint16_t *b,
                         bool transposed, bool adds) {
  SIM_REQUIRE((uintptr_t)b % 1024 < 128 && (uintptr_t)b % 16 == 0, "wgmma was given a misaligned tile");
  const WarpShare *lanes = warp_share({a[0], a[1], a[2], a[3]});
  auto &started = products[threadIdx.x].items;
  auto product =
      std::find_if(started.begin(), started.end(), [&](const Product &p) { return p.cells == cells; });
  if (product == started.end()) {
    product = started.insert(product, {cells, columns / 2, {}});
    std::copy_n(cells, product->count, product->values);
    std::fill_n(cells, product->count, NAN);
  }
  unsigned group = threadIdx.x % warp_threads / 4;
  for (unsigned i = 0; i < product->count; i++) {
    unsigned half = i / 2 % 2,
             column = i / 4 * 8 + threadIdx.x % 4 * 2 + (i % 2 ^ is_wrong(Library::tensor_cores));
    float sum = adds ? product->values[i] : 0;
    for (unsigned k = 0; k < 16; k++) {
      float left = half_of(lanes[group * 4 + k % 8 / 2][half + k / 8 * 2], k % 2);
      sum += left * (transposed ? swizzled(b, k, column) : swizzled(b, column, k));
    }
    product->values[i] = sum;
  }
}

void commit_products() { products[threadIdx.x].commit(); }

void wait_for_products(size_t pending) {
  products[threadIdx.x].wait(pending, [](const Product &p) { std::copy_n(p.values, p.count, p.cells); });
}

} // namespace sim
