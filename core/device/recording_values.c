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

enum { MOST_STREAMS = 8 }; /* the common one, and a lane for each place that this rank has in a group */

/* Where a launch begins to draw from one stream. */
typedef struct stream_base {
  uint64_t lane;
  lk_random *host;
  void *device;
} stream_base;

typedef struct random_part {
  lk_generator start;
  stream_base bases[MOST_STREAMS];
  int count;
  uint64_t common_blocks, lane_blocks; /* that a step takes */
} random_part;

static lk_status close_random(void *state) {
  random_part *part = state;
  lk_generator now = lk_generator_state();
  part->common_blocks = now.common.position - part->start.common.position;
  part->lane_blocks = now.lane_position - part->start.lane_position;
  return LK_OK;
}

/* A function may be called both inside a wrapper's forward and outside it. */
static lk_fit fit_random(const void *state) {
  lk_generator then = ((const random_part *)state)->start, now = lk_generator_state();
  return then.lane == now.lane && then.is_private == now.is_private ? LK_FITS : LK_UNFIT;
}

static lk_status repeat_random(void *state) {
  random_part *part = state;
  lk_generator now = lk_generator_state();
  for (int i = 0; i < part->count; i++) *part->bases[i].host = lk_generator_stream(&now, part->bases[i].lane);
  now.common.position += part->common_blocks;
  now.lane_position += part->lane_blocks;
  lk_generator_set_state(now);
  return LK_OK;
}

static lk_status add_base(random_part *part, uint64_t lane) {
  if (part->count == MOST_STREAMS)
    return lk_recording_refuse("draw random numbers in so many groups' wrappers");
  stream_base *base = &part->bases[part->count];
  lk_status status = lk_recording_add_variable(sizeof *base->host, (void **)&base->host, &base->device);
  if (status != LK_OK) lk_recording_spoil("it ran out of memory");
  LK_TRY(status);
  base->lane = lane;
  *base->host = lk_generator_stream(&part->start, lane);
  part->count++;
  return LK_OK;
}

lk_status lk_recording_rebase_random(lk_random *stream, const lk_random **base) {
  static const lk_part_type type = {sizeof(random_part), .close = close_random, .fit = fit_random,
                                    .repeat = repeat_random};
  const lk_generator *generator = &lk_active_recording->random_start;
  uint64_t lane = lk_generator_lane_of(generator, *stream);
  lk_random start = lk_generator_stream(generator, lane);
  if (lane > INT32_MAX || stream->position < start.position)
    return lk_recording_refuse("repeat random numbers that were drawn before it was called");
  random_part *part = NULL;
  LK_TRY(lk_recording_get_part(&type, &part));
  part->start = *generator;
  int place = 0;
  while (place < part->count && part->bases[place].lane != lane) place++;
  if (place == part->count) LK_TRY(add_base(part, lane));
  stream->position -= start.position;
  *base = part->bases[place].device;
  return LK_OK;
}
