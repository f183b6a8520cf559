/* A scope holds a dynamic setting, such as no_grad or no_sync. Open scopes form a chain, in which the
 * innermost scope of each key wins. Whoever opens a scope owns its memory. An embedder with coroutines keeps
 * a chain for each and switches. */
#pragma once

#include "base/macros.h"

#include <stdint.h>

LK_BEGIN_C

typedef struct lk_scope {
  const void *key;
  int64_t value;
  const char *origin; /* where it was opened, for messages; may be NULL */
  const struct lk_scope *outer;
} lk_scope;

const lk_scope *lk_scope_innermost(void);
void lk_scope_switch(const lk_scope *innermost);
/* Returns the innermost open scope of `key`, or NULL. */
const lk_scope *lk_scope_find(const void *key);

/* Keeps a scope open until the enclosing block ends. */
#define LK_SCOPE(scope_key, scope_value)                                               \
  __attribute__((cleanup(lk_scope_leave)))                                             \
  const lk_scope block_scope_ = {(scope_key), (scope_value), 0, lk_scope_innermost()}; \
  lk_scope_switch(&block_scope_)
void lk_scope_leave(const lk_scope *scope);

LK_END_C
