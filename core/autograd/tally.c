#include "autograd/tally.h"

#include "autograd/run.h"

void lk_call_site_locate(lk_call_site *site) {
  *site = (lk_call_site){0};
  const lk_embedder *embedder = lk_embedder_get();
  if (embedder->locate_call) embedder->locate_call(site);
}

void lk_node_set_tally(lk_node *node, lk_tally *tally, lk_tally_kind kind, double count,
                       lk_tensor *device_count) {
  *tally = (lk_tally){.kind = kind, .count = count, .device_count = lk_tensor_retain(device_count)};
  if (kind != LK_TALLY_COLUMNS) lk_call_site_locate(&tally->site);
  node->tally = tally;
}

lk_tensor *lk_node_divisor(const lk_node *node) { return task_of(node)->divisor; }

bool lk_node_is_in_dry_run(const lk_node *node) { return node->run->is_dry; }
