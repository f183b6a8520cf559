#include "autograd/tally.h"

#include "autograd/run.h"

static void (*locator)(lk_call_site *site);

void lk_call_site_set_locator(void (*locate)(lk_call_site *site)) { locator = locate; }

void lk_call_site_locate(lk_call_site *site) {
  *site = (lk_call_site){0};
  if (locator) locator(site);
}

void lk_node_set_tally(lk_node *node, lk_tally *tally, lk_tally_kind kind, double count,
                       lk_tensor *device_count) {
  *tally = (lk_tally){.kind = kind, .count = count, .device_count = lk_tensor_retain(device_count)};
  if (kind != LK_TALLY_COLUMNS) lk_call_site_locate(&tally->site);
  node->tally = tally;
}

lk_tensor *lk_node_divisor(const lk_node *node) { return task_of(node)->divisor; }
