#include "job/call.h"

#include "device/table.h"

#define NAME(value, name) name,
static const char *const kind_names[] = {LK_COLLECTIVES(NAME)}, *const op_names[] = {LK_REDUCE_OPS(NAME)};

const char *lk_collective_name(lk_collective_kind kind) { return kind_names[kind]; }

const char *lk_descriptor_name(const lk_descriptor *call) {
  return call->has_equal_parts ? "all_gather_into_tensor" : kind_names[call->kind];
}

bool lk_collective_reduces(lk_collective_kind kind) {
  return kind == LK_ALL_REDUCE || kind == LK_REDUCE || kind == LK_REDUCE_SCATTER;
}

const char *lk_collective_peer_role(lk_collective_kind kind) {
  if (kind == LK_BROADCAST || kind == LK_SCATTER || kind == LK_RECV) return "src";
  return kind == LK_REDUCE || kind == LK_GATHER || kind == LK_SEND ? "dst" : NULL;
}

void lk_descriptor_describe(const lk_descriptor *call, lk_text *text) {
  const char *role = lk_collective_peer_role(call->kind);
  bool has_tensor = call->device_type >= 0;
  lk_text_add(text, "%s(", lk_descriptor_name(call));
  if (has_tensor) lk_text_add(text, "%s %s", lk_dtype_name(call->dtype), LK_SHAPE_TEXT(&call->shape));
  if (call->device_type > LK_DEVICE_CPU)
    lk_text_add(text, " on %s", lk_device_type_name((lk_device_type)call->device_type));
  if (lk_collective_reduces(call->kind)) lk_text_add(text, ", op = %s", op_names[call->op]);
  if (role) lk_text_add(text, "%s%s = %d", has_tensor ? ", " : "", role, call->peer);
  lk_text_add(text, ")");
  if (call->purpose[0]) lk_text_add(text, " for %s", call->purpose);
  if (call->site.text[0]) lk_text_add(text, " at %s", call->site.text);
  if (call->captured_as) lk_text_add(text, " (captured as call %llu)", (unsigned long long)call->captured_as);
}
