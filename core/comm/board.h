/* The board: a ring in shared memory on which each member posts every call, so that the others
 * can compare. */
#pragma once

#include "base/text.h"
#include "comm/collective.h"

#include <stdatomic.h>

enum { LK_BOARD_DEPTH = 64 };

/* The same on every host. */
typedef struct lk_lane_name {
  uint32_t group; /* in order of creation */
  uint32_t epoch; /* see epoch.h */
  uint32_t lane;  /* 0 for the collectives, or 1 + sender * the group's size + receiver */
} lk_lane_name;

/* What a member's transport tells the others', once, so that they can connect. */
typedef struct lk_note {
  uint64_t length;
  char bytes[160 * LK_MAX_RANKS];
} lk_note;

/* Why a member gave up a call that it had posted: the first line of its error. */
typedef struct lk_dropout {
  char text[512];
} lk_dropout;

typedef struct lk_descriptor {
  lk_collective_kind kind;
  lk_reduce_op op;
  int peer;
  int device_type; /* -1 with no tensor */
  lk_dtype dtype;
  bool eager;           /* its rank starts without waiting for the others to agree */
  uint64_t recorded_as; /* in a graph: its number in the lane when it was recorded, from 1; otherwise 0 */
  lk_shape shape;
  char purpose[96];
  lk_site site;
} lk_descriptor;

typedef struct lk_board_row {
  _Alignas(64) _Atomic uint64_t posted;
  atomic_bool has_dropped_out;            /* read with `posted` in every call, so on its cache line */
  _Alignas(64) _Atomic uint64_t verified; /* this member has no more use for anyone's earlier entries */
  atomic_bool has_note;
  lk_dropout dropout;
  lk_note note;
  _Alignas(64) lk_descriptor ring[LK_BOARD_DEPTH];
} lk_board_row;

typedef struct lk_board {
  lk_board_row *rows;
  const int *ranks; /* of the members, in the world */
  int size, index;
  lk_lane_name name;
} lk_board;

typedef struct lk_verdict {
  bool complete;   /* every member has posted */
  bool mismatched; /* among those who have */
  bool any_eager;
} lk_verdict;

/* Calls are numbered from 0 in the order of posting. */
bool lk_board_has_room(const lk_board *board, uint64_t sequence);
/* Whether the members on this host are done with the entry that this call would replace. */
bool lk_board_may_overwrite(const lk_board *board, uint64_t sequence);
void lk_board_post(const lk_board *board, uint64_t sequence, const lk_descriptor *call);
/* NULL until that member has posted it. */
const lk_descriptor *lk_board_entry(const lk_board *board, int member, uint64_t sequence);
/* This member must have posted it. */
lk_verdict lk_board_compare(const lk_board *board, uint64_t sequence);
void lk_board_mark_verified(const lk_board *board, uint64_t count);
void lk_board_leave_note(const lk_board *board, const lk_note *note);
/* NULL until that member has left it. */
const lk_note *lk_board_note(const lk_board *board, int member);
/* Tells the others, once, that this member will take no further part. */
void lk_board_drop_out(const lk_board *board, const char *reason);
/* NULL unless that member has dropped out. */
const char *lk_board_dropout_reason(const lk_board *board, int member);
/* Wakes every member. */
void lk_board_ring(const lk_board *board);

/* "all_reduce(float32 [4], op = sum) at train.lua:12" */
void lk_descriptor_describe(const lk_descriptor *call, lk_text *text);
/* A line for each distinct call, with the ranks that made it. */
void lk_board_describe(const lk_board *board, uint64_t sequence, lk_text *text);

const char *lk_collective_name(lk_collective_kind kind);
bool lk_collective_reduces(lk_collective_kind kind);
/* "src", "dst", or NULL for a collective that names no rank. */
const char *lk_collective_peer_role(lk_collective_kind kind);
