#include "ops/loss_reduction.h"

#include "ops/reduce.h"

#include <string.h>

lk_status lk_loss_reduction_parse(const char *name, lk_loss_reduction *out) {
  static const char *const names[] = {
      [LK_LOSS_MEAN] = "mean", [LK_LOSS_SUM] = "sum", [LK_LOSS_NONE] = "none"};
  for (int i = 0; i < LK_LENGTH(names); i++) {
    *out = (lk_loss_reduction)i;
    if (strcmp(name, names[i]) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT, "reduction must be \"mean\", \"sum\" or \"none\", got \"%s\"", name);
}

lk_status lk_loss_reduce(lk_tensor *losses, lk_loss_reduction reduction, lk_tensor **out) {
  if (reduction == LK_LOSS_NONE) return lk_tensor_share(losses, out);
  return (reduction == LK_LOSS_MEAN ? lk_mean : lk_sum)(losses, NULL, false, out);
}
