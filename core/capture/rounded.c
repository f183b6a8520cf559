#include "capture/rounded.h"

#include "capture/capture.h"
#include "tensor/rounded.h"

/* A capture makes no copy, so one that the step used was current when the step began. */
typedef struct used_copy {
  lk_storage *weights, *copy; /* both are held */
  bool ends_current;
} used_copy;

typedef struct used_copies {
  used_copy *items;
  size_t count, capacity;
} used_copies;

static lk_status close_copies(void *state) {
  const used_copies *all = state;
  for (size_t i = 0; i < all->count; i++)
    all->items[i].ends_current = lk_rounded_current(all->items[i].weights) == all->items[i].copy;
  return LK_OK;
}

static lk_status refill_outdated(void *state) {
  const used_copies *all = state;
  for (size_t i = 0; i < all->count; i++) {
    const used_copy *used = &all->items[i];
    if (lk_rounded_current(used->weights) != used->copy) LK_TRY(lk_rounded_fill(used->weights, used->copy));
  }
  return LK_OK;
}

/* By now the other hooks have raised the versions of the weights that the step writes. */
static lk_status declare_current(void *state) {
  const used_copies *all = state;
  for (size_t i = 0; i < all->count; i++) {
    if (all->items[i].ends_current) lk_rounded_set(all->items[i].weights, all->items[i].copy);
  }
  return LK_OK;
}

static void release_copies(void *state) {
  const used_copies *all = state;
  for (size_t i = 0; i < all->count; i++) {
    lk_storage_release(all->items[i].weights);
    lk_storage_release(all->items[i].copy);
  }
  free(all->items);
}

static const lk_replay_hook_type type = {sizeof(used_copies), .close = close_copies,
                                         .repeat = refill_outdated, .announce = declare_current,
                                         .destroy = release_copies};

lk_status lk_capture_watch_rounded(void) {
  used_copies *all = NULL;
  return lk_capture_add_hook(&type, &all);
}

lk_status lk_capture_add_rounded(lk_storage *weights, lk_storage *copy) {
  used_copies *all = NULL;
  LK_TRY(lk_capture_get_hook(&type, &all));
  for (size_t i = all->count; i-- > 0;) {
    if (all->items[i].copy == copy) return LK_OK;
  }
  LK_TRY(LK_RESERVE(all->items, all->capacity, all->count + 1));
  weights->references++;
  copy->references++;
  all->items[all->count++] = (used_copy){weights, copy};
  return LK_OK;
}
