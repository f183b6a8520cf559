/* The registry lists every op that can be called by name, and has the one path by which Lua and the C API
 * call it.
 *
 *
 * An entry is an op's declaration with what has been parsed from it. The built-in ops come first, and those
 * of plug-ins follow in the order of their definition. An entry never moves and is never freed. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

typedef enum lk_result_kind {
  LK_RESULT_TENSOR,
  LK_RESULT_PAIR,
  LK_RESULT_TRIPLE,
  LK_RESULT_LIST,
  LK_RESULT_TENSOR_OR_LIST,
  LK_RESULT_TRUTH
} lk_result_kind;

typedef struct lk_op_entry {
  const lk_op *op;
  /* For a plug-in's op, this runs in place of the declaration's `call`. It is NULL for a built-in one. */
  lk_status (*call_defined)(const struct lk_op_entry *entry, const lk_value *in, lk_results *out);
  /* The rest is set by lk_op_entry_parse, which is left until first use to keep start-up short. */
  const lk_signature *signature;
  lk_result_kind results;
  bool uses_first_tensor; /* its first parameter is a tensor, of which it needs more than the shape */
  bool is_in_place;
  int in_place_flag; /* the parameter that makes it work in place, or 0 */
  int generator;     /* the parameter that names the generator to draw from, or 0 */
} lk_op_entry;

/* A range holds neighbours in the registry. */
typedef struct lk_op_range {
  int first, count;
} lk_op_range;

/* Enters the built-in ops. Later calls do nothing. */
lk_status lk_registry_start(void);
int lk_registry_count(void);
lk_op_entry *lk_registry_at(int index);
/* Returns NULL if no op has that name. */
lk_op_entry *lk_registry_find(const char *name);
/* The caller has checked that the name is new. */
lk_status lk_registry_add(lk_op_entry *entry);
/* Unlists all but the first `count` entries, as after a plug-in has failed halfway. */
void lk_registry_truncate(int count);

/* Returns whether the op's name ends in an underscore. */
bool lk_op_is_in_place(const lk_op *op);
/* Does nothing to an entry that has been parsed. */
lk_status lk_op_entry_parse(lk_op_entry *entry);
/* Runs a parsed op inside a trace span, under autocast, and with any generator that it was given. It fails if
 * an unfinished collective still uses the first tensor. After a failure the caller must clear `out`. */
lk_status lk_op_entry_call(const lk_op_entry *entry, const lk_value *in, lk_results *out);

LK_END_C
