/* The implementation of lockstep.h: a top layer that checks arguments, converts them, and calls the runtime.
 *
 * Public names and internal ones overlap, as lk_tensor_new does. The build therefore makes a copy of
 * lockstep.h in which lk_ is lk_api_ and LK_ is LK_API_, and this folder implements that copy. Only the
 * opaque types lk_tensor, lk_device, lk_group and lk_work keep their names. The first three are the runtime's
 * own, and jobs.c says what the last is. The public library, public/exports.c, gives each function its public
 * name again.
 *
 * No public struct is laid out by an internal header, so the runtime can change without breaking the ABI.
 * Where this layer passes a number or a shape straight through, a static assertion says so.
 *
 * The invariant: a function that touches the runtime's state holds the lock, through LK_ENTER. */
#pragma once

#include "tensor/layout.h"

#include <lockstep_renamed.h>

/* Takes the lock, starts the runtime if need be, and frees what other threads have released. The lock is held
 * even if this fails. */
lk_status lk_gate_enter(void);
void lk_gate_leave(const lk_status *entered);

/* These hold the lock until the block ends. If the runtime cannot start, they return the status or
 * `fallback`. */
#define LK_ENTER() LK_ENTER_OR(entered_)
#define LK_ENTER_OR(fallback)                                                         \
  __attribute__((cleanup(lk_gate_leave))) const lk_status entered_ = lk_gate_enter(); \
  if (entered_ != LK_OK) return fallback

/* Calls `destroy` on an object that is not NULL: now if this thread is the one that uses the runtime, and
 * otherwise when that thread next enters. */
void lk_gate_release(void (*destroy)(void *object), void *object);

#define LK_REQUIRE_GIVEN(pointer) LK_REQUIRE(pointer, "%s: %s is NULL", LK_PUBLIC_NAME, #pointer)
/* The enclosing function's name without its prefix. */
#define LK_PUBLIC_NAME (&__func__[sizeof "lk_api_" - 1])

#define LK_ASSERT_SAME(name) _Static_assert((int)LK_API_##name == (int)LK_##name, #name " has changed")

/* A status that a user's function has returned may be any number. */
lk_status lk_import_status(lk_api_status status);
lk_status lk_import_dtype(int64_t dtype, lk_dtype *out);
lk_status lk_import_shape(const lk_api_shape *shape, lk_shape *out);
/* Borrows the entries, none of which may be NULL. Messages call each of them a `noun`. */
lk_status lk_import_list(const lk_api_tensor_list *list, const char *noun, lk_tensor_list *out);
/* The same for parameters, of which there must be some, and no two the same. */
lk_status lk_import_parameters(const lk_api_tensor_list *list, lk_tensor_list *out);
/* Moves a list into the caller's variable, and clears what that held. */
void lk_export_list(lk_tensor_list *list, lk_api_tensor_list *out);
