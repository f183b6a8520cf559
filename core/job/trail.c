#include "job/trail.h"

#include "device/table.h"
#include "net/wire.h"

#include <string.h>

void lk_trail_note_call(lk_trail *trail, const lk_descriptor *call) {
  trail->call.kind = call->kind;
  trail->call.op = call->op;
  trail->call.peer = call->peer;
  trail->call.device_type = call->device_type;
  trail->call.dtype = call->dtype;
  trail->call.shape = call->shape;
  memcpy(trail->call.purpose, call->purpose, sizeof trail->call.purpose);
  trail->call.site = call->site;
  trail->has_call = true;
  trail->stepped_since_call = false;
}

void lk_trail_note_step(lk_trail *trail, int64_t steps, const lk_site *site) {
  trail->steps = LK_MAX(trail->steps, steps);
  trail->step_site = *site;
  trail->stepped_since_call = true;
}

static bool is_describable(const lk_descriptor *call) {
  return (unsigned)call->kind <= LK_RECV && (unsigned)call->op <= LK_PRODUCT &&
         (unsigned)call->dtype < LK_DTYPE_COUNT && call->device_type < LK_DEVICE_TYPE_COUNT &&
         (unsigned)call->shape.ndim <= LK_MAX_DIMS;
}

void lk_trail_describe(const lk_trail *trail, lk_text *text) {
  lk_trail last = *trail;
  lk_make_printable(last.call.purpose, sizeof last.call.purpose);
  lk_make_printable(last.call.site.text, sizeof last.call.site.text);
  lk_make_printable(last.step_site.text, sizeof last.step_site.text);
  const char *line = last.stepped_since_call ? last.step_site.text : last.call.site.text;
  lk_text_add(text, "\n  last seen %s%s%s", line[0] ? "at " : "", line, line[0] ? ", " : "");
  if (last.steps > 0)
    lk_text_add(text, "in step %llu (after optimizer step %lld of this process)",
                (unsigned long long)last.steps + 1, (long long)last.steps);
  else
    lk_text_add(text, "in step 1 (before any optimizer step)");
  lk_text_add(text, "\n  last collective: ");
  lk_descriptor call = {.kind = last.call.kind,
                        .op = last.call.op,
                        .peer = last.call.peer,
                        .device_type = last.call.device_type,
                        .dtype = last.call.dtype,
                        .shape = last.call.shape,
                        .site = last.call.site};
  memcpy(call.purpose, last.call.purpose, sizeof last.call.purpose);
  if (last.has_call && is_describable(&call))
    lk_descriptor_describe(&call, text);
  else
    lk_text_add(text, "none");
}
