/* Listing ops and calling them. A public lk_op is an entry of the registry. */
#include "api/values.h"

#include "ops/registry.h"

static lk_op_entry *entry_of(const lk_api_op *op) { return (lk_op_entry *)op; }

int lk_api_op_count(void) {
  LK_ENTER_OR(-1);
  return lk_registry_count();
}

const lk_api_op *lk_api_op_at(int index) {
  LK_ENTER_OR(NULL);
  return index >= 0 && index < lk_registry_count() ? (const lk_api_op *)lk_registry_at(index) : NULL;
}

lk_api_status lk_api_op_find(const char *name, const lk_api_op **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(name);
  LK_REQUIRE_GIVEN(out);
  const lk_op_entry *entry = lk_registry_find(name);
  LK_REQUIRE(entry, "there is no op named \"%s\"", name);
  *out = (const lk_api_op *)entry;
  return LK_OK;
}

const char *lk_api_op_name(const lk_api_op *op) { return op ? entry_of(op)->op->name : NULL; }

const char *lk_api_op_signature(const lk_api_op *op) { return op ? entry_of(op)->op->signature : NULL; }

const char *lk_api_op_help(const lk_api_op *op) { return op ? entry_of(op)->op->help : NULL; }

static lk_status call(lk_op_entry *entry, const lk_api_value *arguments, int count, lk_results *out) {
  lk_value in[LK_MAX_PARAMETERS];
  lk_status status = lk_op_entry_parse(entry);
  if (status == LK_OK) status = lk_import_arguments(entry->signature, arguments, count, in);
  if (status == LK_OK) status = lk_op_entry_call(entry, in, out);
  if (status != LK_OK) lk_error_prefix("%s", entry->op->name);
  return status;
}

#define AUTO_RESULTS __attribute__((cleanup(lk_results_clear)))

lk_api_status lk_api_op_call(const lk_api_op *op, const lk_api_value *arguments, int count,
                             lk_api_results *out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(op);
  LK_REQUIRE_GIVEN(out);
  AUTO_RESULTS lk_results results = {0};
  LK_TRY(call(entry_of(op), arguments, count, &results));
  if (results.tensor) {
    LK_TRY(lk_tensor_list_new(results.third ? 3 : results.second ? 2 : 1, &results.list));
    lk_tensor_move(&results.tensor, &results.list.items[0]);
    if (results.second) lk_tensor_move(&results.second, &results.list.items[1]);
    if (results.third) lk_tensor_move(&results.third, &results.list.items[2]);
  }
  lk_export_list(&results.list, &out->tensors);
  out->truth = results.truth;
  return LK_OK;
}

lk_api_status lk_api_op_apply(const char *name, const lk_api_value *arguments, int count, lk_tensor **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(out);
  const lk_api_op *op = NULL;
  AUTO_RESULTS lk_results results = {0};
  LK_TRY(lk_api_op_find(name, &op));
  LK_TRY(call(entry_of(op), arguments, count, &results));
  LK_REQUIRE(results.tensor && !results.second,
             "%s: its result is not one tensor, so call it with lk_op_call", name);
  return lk_tensor_move(&results.tensor, out);
}

/* The typed forms */

lk_api_status lk_api_full(const lk_api_shape *shape, lk_api_scalar value, lk_api_dtype dtype,
                          lk_device *device, lk_tensor **out) {
  LK_REQUIRE_GIVEN(shape);
  LK_REQUIRE(value.dtype == LK_API_FLOAT64 || value.dtype == LK_API_INT64 || value.dtype == LK_API_BOOL,
             "full: the value must come from lk_scalar_real or lk_scalar_integer");
  lk_api_value number =
      value.dtype == LK_API_FLOAT64 ? LK_API_REAL(value.as.real) : LK_API_INTEGER(value.as.integer);
  return LK_API_APPLY(full, out, LK_API_INTEGERS(shape->size, shape->ndim), number,
                      LK_API_NAMED("dtype", LK_API_DTYPE(dtype)),
                      LK_API_NAMED("device", LK_API_DEVICE(device)));
}

lk_api_status lk_api_fill_normal(lk_tensor *x, double mean, double deviation) {
  LK_ENTER();
  LK_AUTO lk_tensor *same = NULL;
  return LK_API_APPLY(normal_, &same, LK_API_TENSOR(x), LK_API_REAL(mean), LK_API_REAL(deviation));
}

lk_api_status lk_api_linear(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **out) {
  return LK_API_APPLY(linear, out, LK_API_TENSOR(x), LK_API_TENSOR(weight), LK_API_TENSOR(bias));
}

lk_api_status lk_api_mse_loss(lk_tensor *input, lk_tensor *target, lk_api_loss_reduction reduction,
                              lk_tensor **out) {
  static const char *const names[] = {
      [LK_API_LOSS_MEAN] = "mean", [LK_API_LOSS_SUM] = "sum", [LK_API_LOSS_NONE] = "none"};
  LK_REQUIRE(reduction >= 0 && reduction < LK_LENGTH(names),
             "mse_loss: %d is not a reduction, such as LK_LOSS_MEAN", reduction);
  return LK_API_APPLY(mse_loss, out, LK_API_TENSOR(input), LK_API_TENSOR(target),
                      LK_API_NAMED("reduction", LK_API_STRING(names[reduction])));
}
