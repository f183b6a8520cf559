/* The kinds of call, and the descriptor that says which call a rank made. They are defined below comm/
 * because the job's memory holds them too, in injected faults and in trails. */
#pragma once

#include "base/text.h"
#include "job/rank.h"
#include "tensor/tensor.h"

LK_BEGIN_C

#define LK_COLLECTIVES(X)                                                        \
  X(LK_BARRIER, "barrier")                                                       \
  X(LK_ALL_REDUCE, "all_reduce")                                                 \
  X(LK_BROADCAST, "broadcast")                                                   \
  X(LK_REDUCE, "reduce")         /* Only the peer's tensor changes. */           \
  X(LK_ALL_GATHER, "all_gather") /* Ranks may give different numbers of rows. */ \
  X(LK_GATHER, "gather")                                                         \
  X(LK_SCATTER, "scatter") /* Only the peer needs a tensor. */                   \
  X(LK_REDUCE_SCATTER, "reduce_scatter")                                         \
  X(LK_ALL_TO_ALL, "all_to_all")                                                 \
  X(LK_SEND, "send")                                                             \
  X(LK_RECV, "recv")

#define LK_REDUCE_OPS(X) \
  X(LK_SUM, "sum") X(LK_AVG, "avg") X(LK_MAX_OP, "max") X(LK_MIN_OP, "min") X(LK_PRODUCT, "product")

#define LK_COMM_ENUMERATOR(value, name) value,
typedef enum lk_collective_kind { LK_COLLECTIVES(LK_COMM_ENUMERATOR) } lk_collective_kind;
typedef enum lk_reduce_op { LK_REDUCE_OPS(LK_COMM_ENUMERATOR) } lk_reduce_op;

/* A site is the place in a script that made a call, such as "train.lua:12". */
typedef struct lk_site {
  char text[96];
} lk_site;

/* A descriptor is plain data that says everything about a call that ranks compare or report. */
typedef struct lk_descriptor {
  lk_collective_kind kind;
  lk_reduce_op op;
  int peer;
  int device_type; /* It is -1 for a call with no tensor. */
  lk_dtype dtype;
  bool eager;           /* An eager call starts before the other ranks have agreed to it. */
  bool has_equal_parts; /* This all_gather was given its output, so all ranks have the same rows. */
  /* For a call in a captured graph, this is its number in its channel at capture, from 1. Otherwise it is 0.
   */
  uint64_t captured_as;
  lk_shape shape;
  char purpose[96];
  uint32_t checksum; /* See lk_request. */
  lk_site site;
} lk_descriptor;

/* Adds a text such as "all_reduce(float32 [4], op = sum) at train.lua:12". */
void lk_descriptor_describe(const lk_descriptor *call, lk_text *text);

const char *lk_collective_name(lk_collective_kind kind);
/* Returns the name by which a script makes the call. */
const char *lk_descriptor_name(const lk_descriptor *call);
bool lk_collective_reduces(lk_collective_kind kind);
/* Returns "src" or "dst", or NULL for a collective that names no rank. */
const char *lk_collective_peer_role(lk_collective_kind kind);

/* Returns whether the call works in the tensor that it is given, and so makes no new one. */
static inline bool lk_collective_is_in_place(lk_collective_kind kind) {
  return kind == LK_ALL_REDUCE || kind == LK_BROADCAST || kind == LK_REDUCE || kind == LK_SEND ||
         kind == LK_RECV;
}

static inline bool lk_collective_gathers(lk_collective_kind kind) {
  return kind == LK_ALL_GATHER || kind == LK_GATHER;
}

LK_END_C
