/* A graph freezes its kernels' arguments. What changes between replays is therefore read from device memory,
 * and gathered in pages so that one copy sends it all. */
#include "device/recording_state.h"

#include "base/heap.h"

#include <string.h>

enum { PAGE_BYTES = 32 << 10, ALIGNMENT = 64 };

/* Not from the pool, whose blocks the graph may overwrite before it comes to read this one. */
static lk_status add_page(lk_recording *recording, size_t bytes, bool varies) {
  LK_TRY(LK_RESERVE(recording->pages, recording->page_capacity, recording->page_count + 1));
  lk_page page = {.size = LK_MAX(bytes, PAGE_BYTES), .varies = varies};
  LK_AUTO_FREE char *host = NULL;
  LK_TRY(LK_NEW(host, page.size));
  LK_TRY(lk_block_acquire_unpooled(recording->device, page.size, &page.block));
  page.host = host;
  host = NULL;
  recording->pages[recording->page_count++] = page;
  return LK_OK;
}

static lk_status reserve(size_t bytes, bool varies, void **host, void **device) {
  lk_recording *recording = lk_active_recording;
  bytes = LK_CEIL_DIV(bytes, ALIGNMENT) * ALIGNMENT;
  size_t place = 0;
  for (; place < recording->page_count; place++) {
    const lk_page *page = &recording->pages[place];
    if (page->varies == varies && page->used + bytes <= page->size) break;
  }
  if (place == recording->page_count) LK_TRY(add_page(recording, bytes, varies));
  lk_page *page = &recording->pages[place];
  *host = page->host + page->used;
  *device = (char *)page->block->data + page->used;
  page->used += bytes;
  return LK_OK;
}

lk_status lk_recording_add_variable(size_t bytes, void **host, void **device) {
  return reserve(bytes, true, host, device);
}

lk_status lk_recording_add_constant(const void *host, size_t bytes, void **device) {
  void *copy = NULL;
  LK_TRY(reserve(bytes, false, &copy, device));
  memcpy(copy, host, bytes);
  return LK_OK;
}

lk_status lk_pages_send(lk_recording *recording) {
  lk_device *device = recording->device;
  for (size_t i = 0; i < recording->page_count; i++) {
    lk_page *page = &recording->pages[i];
    if (!page->host) continue;
    LK_TRY(device->table->upload(device, page->block->data, page->host, page->used));
    if (page->varies) continue;
    free(page->host);
    page->host = NULL;
  }
  return LK_OK;
}

void lk_pages_free(lk_recording *recording) {
  for (size_t i = 0; i < recording->page_count; i++) {
    lk_block_release(recording->device, recording->pages[i].block);
    free(recording->pages[i].host);
  }
  free(recording->pages);
}

/* Random numbers */

typedef struct random_part {
  lk_random start, *base;
  void *device_base;
  uint64_t blocks; /* that a step takes */
} random_part;

static lk_status close_random(void *state) {
  random_part *part = state;
  part->blocks = lk_random_state().position - part->start.position;
  return LK_OK;
}

static lk_status repeat_random(void *state) {
  random_part *part = state;
  *part->base = lk_random_take(part->blocks);
  return LK_OK;
}

lk_status lk_recording_rebase_random(lk_random *stream, const lk_random **base) {
  static const lk_part_type type = {sizeof(random_part), .close = close_random, .repeat = repeat_random};
  lk_random start = lk_active_recording->random_start;
  if (stream->seed != start.seed || stream->position < start.position)
    return lk_recording_refuse("repeat random numbers that were drawn before it was called");
  random_part *part = NULL;
  LK_TRY(lk_recording_get_part(&type, &part));
  if (!part->base) {
    lk_status status = lk_recording_add_variable(sizeof start, (void **)&part->base, &part->device_base);
    if (status != LK_OK) lk_recording_spoil("it ran out of memory");
    LK_TRY(status);
    part->start = *part->base = start;
  }
  stream->position -= start.position;
  *base = part->device_base;
  return LK_OK;
}
