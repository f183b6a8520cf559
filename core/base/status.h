/* base/ holds the utilities that every layer uses, and this header defines how all of them report errors.
 *
 * A status says whether a call failed, and what kind of failure it was. The invariant is that a function
 * which returns a failure has left a message for the calling thread. Nothing in core/ exits or jumps out of
 * its caller. Messages count dimensions and positions from 1, as scripts do, while C code counts them from
 * 0. */
#pragma once

#include "base/macros.h"

LK_BEGIN_C

typedef enum lk_status {
  LK_OK,
  LK_ERROR_ARGUMENT,
  LK_ERROR_MEMORY,
  LK_ERROR_DEVICE,
  LK_ERROR_AUTOGRAD,
  LK_ERROR_COMM,
  LK_ERROR_IO,
  LK_ERROR_CALLBACK, /* the embedder's code failed, and the embedder holds the details */
} lk_status;

enum { LK_ERROR_CAPACITY = 8192 };

/* Returns the message of this thread's latest failure. */
const char *lk_error_message(void);
/* The arguments of these two may include the current message. */
void lk_error_set(const char *format, ...) LK_PRINTF(1, 2);
void lk_error_prefix(const char *format, ...) LK_PRINTF(1, 2);

#define LK_FAIL(status, ...) (lk_error_set(__VA_ARGS__), (status))

#define LK_TRY(call)                    \
  do {                                  \
    lk_status tried_ = (call);          \
    if (tried_ != LK_OK) return tried_; \
  } while (0)

/* Rejects an argument. */
#define LK_REQUIRE(condition, ...)                                    \
  do {                                                                \
    if (!(condition)) return LK_FAIL(LK_ERROR_ARGUMENT, __VA_ARGS__); \
  } while (0)

LK_END_C
