#include "device/blocks.h"

#include "base/pool.h"

/* A search looks at few blocks of a bin, so that it takes constant time. Those of one bin differ by at most a
 * sixteenth. */
enum { STEP_BITS = 4, STEPS = 1 << STEP_BITS, MOST_COMPARED = 32 };

static lk_pool headers;

static int bin_of(size_t size) {
  size_t units = size / LK_SMALLEST_BLOCK;
  if (units < STEPS) return (int)units;
  int shift = 63 - __builtin_clzll(units) - STEP_BITS;
  return shift * STEPS + (int)(units >> shift);
}

lk_status lk_block_new_below(lk_block *above, size_t size, lk_block **out) {
  lk_block *block = lk_pool_take(&headers, sizeof *block);
  if (!block) return LK_FAIL(LK_ERROR_MEMORY, "out of host memory for a block's header");
  block->data = (char *)above->data - size;
  block->size = size;
  block->region = above->region;
  block->list = NULL;
  block->below = above->below;
  block->above = above;
  if (block->below) block->below->above = block;
  above->below = *out = block;
  return LK_OK;
}

void lk_block_delete(lk_block *block) {
  block->above->below = block->below;
  if (block->below) block->below->above = block->above;
  lk_pool_give(&headers, block);
}

static void enter(lk_free_list *list, lk_block *block) {
  int bin = block->bin = bin_of(block->size);
  block->list = list;
  block->previous = NULL;
  block->next = list->bins[bin];
  if (block->next) block->next->previous = block;
  list->bins[bin] = block;
  list->occupied[bin / 64] |= UINT64_C(1) << bin % 64;
  list->bytes += block->size;
}

void lk_free_list_remove(lk_block *block) {
  lk_free_list *list = block->list;
  if (block->next) block->next->previous = block->previous;
  if (block->previous)
    block->previous->next = block->next;
  else if (!(list->bins[block->bin] = block->next))
    list->occupied[block->bin / 64] &= ~(UINT64_C(1) << block->bin % 64);
  list->bytes -= block->size;
  block->list = NULL;
}

/* A large block usually stays in its bin. */
static inline void resize_free(lk_block *block, size_t size) {
  lk_free_list *list = block->list;
  if (bin_of(size) == block->bin) {
    list->bytes += size - block->size;
    block->size = size;
    return;
  }
  lk_free_list_remove(block);
  block->size = size;
  enter(list, block);
}

void lk_free_list_add(lk_free_list *list, lk_block *block) {
  lk_block *below = block->below, *above = block->above;
  if (below && below->list == list) {
    lk_free_list_remove(below);
    block->data = below->data;
    block->size += below->size;
    lk_block_delete(below);
  }
  if (above->list != list) {
    enter(list, block);
    return;
  }
  above->data = block->data;
  resize_free(above, above->size + block->size);
  lk_block_delete(block);
}

static lk_block *best_in_bin(lk_block *block, size_t size) {
  lk_block *best = NULL;
  for (int compared = 0; block && compared < MOST_COMPARED; block = block->next, compared++) {
    if (block->size == size) return block;
    if (block->size > size && (!best || block->size < best->size)) best = block;
  }
  return best;
}

lk_block *lk_free_list_best_fit(const lk_free_list *list, size_t size) {
  int bin = bin_of(size);
  lk_block *best = best_in_bin(list->bins[bin], size);
  if (best) return best;
  uint64_t later = ~UINT64_C(1) << bin % 64;
  for (int word = bin / 64; word < LK_LENGTH(list->occupied); word++, later = ~UINT64_C(0)) {
    uint64_t bins = list->occupied[word] & later;
    if (bins) return best_in_bin(list->bins[word * 64 + __builtin_ctzll(bins)], size);
  }
  return NULL;
}

lk_status lk_block_take(lk_block *block, size_t size, lk_block **out) {
  if (block->size == size) {
    lk_free_list_remove(*out = block);
    return LK_OK;
  }
  LK_TRY(lk_block_new_below(block, size, out));
  (*out)->data = block->data;
  block->data = (char *)block->data + size;
  resize_free(block, block->size - size);
  return LK_OK;
}

static lk_block *first_below_bin(const lk_free_list *list, int bin) {
  while (--bin >= 0)
    if (list->bins[bin]) return list->bins[bin];
  return NULL;
}

lk_block *lk_free_list_first(const lk_free_list *list) { return first_below_bin(list, LK_BIN_COUNT); }

lk_block *lk_free_list_next(const lk_block *block) {
  return block->next ? block->next : first_below_bin(block->list, block->bin);
}
