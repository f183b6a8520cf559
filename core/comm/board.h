/* A board has a row in the job memory for each member of a channel. A member posts the descriptor of every
 * call on the ring in its own row, and compares it with the same entry of the other rows. Calls are numbered
 * from 0 in the order of posting. An entry is reused only after every member has verified it. */
#pragma once

#include "comm/collective.h"

#include <stdatomic.h>

enum { LK_BOARD_DEPTH = 64 };

/* A channel has the same name on every host. */
typedef struct lk_channel_name {
  uint32_t group; /* Groups are numbered in order of creation. */
  uint32_t generation;
  uint32_t channel; /* It is 0 for the collectives, or else 1 + sender * the group's size + receiver. */
} lk_channel_name;

/* A note is what a member's transport tells the other members, once, so that they can connect. */
typedef struct lk_note {
  uint64_t length;
  char bytes[160 * LK_MAX_RANKS];
} lk_note;

/* A member drops out when it gives up a call that it has posted. This holds the first line of its error. */
typedef struct lk_dropout_reason {
  char text[512];
} lk_dropout_reason;

typedef struct lk_board_row {
  _Alignas(64) _Atomic uint64_t posted;
  atomic_bool has_dropped_out;            /* Every call reads it with `posted`, so they share a cache line. */
  _Alignas(64) _Atomic uint64_t verified; /* This member no longer needs any row's earlier entries. */
  atomic_bool has_note;
  lk_dropout_reason dropout;
  lk_note note;
  _Alignas(64) lk_descriptor ring[LK_BOARD_DEPTH];
} lk_board_row;

typedef struct lk_board {
  lk_board_row *rows;
  const int *ranks; /* These are the members' ranks in the world. */
  int size, index;
  lk_channel_name name;
} lk_board;

typedef struct lk_comparison {
  bool complete;   /* Every member has posted the call. */
  bool mismatched; /* Some of the descriptors that are there differ. */
  bool any_eager;
} lk_comparison;

bool lk_board_has_room(const lk_board *board, uint64_t sequence);
/* Returns whether the members on this host are done with the entry that this call would replace. */
bool lk_board_may_overwrite(const lk_board *board, uint64_t sequence);
void lk_board_post(const lk_board *board, uint64_t sequence, const lk_descriptor *call);
/* Returns NULL until that member has posted the call. */
const lk_descriptor *lk_board_entry(const lk_board *board, int member, uint64_t sequence);
/* Compares the members' descriptors of a call, which this member must have posted. */
lk_comparison lk_board_compare(const lk_board *board, uint64_t sequence);
void lk_board_mark_verified(const lk_board *board, uint64_t count);
void lk_board_leave_note(const lk_board *board, const lk_note *note);
/* Returns NULL until that member has left its note. */
const lk_note *lk_board_note(const lk_board *board, int member);
/* Tells the other members that this one will take no further part. Call it at most once. */
void lk_board_drop_out(const lk_board *board, const char *reason);
/* Returns NULL unless that member has dropped out. */
const char *lk_board_dropout_reason(const lk_board *board, int member);
/* Wakes every member. */
void lk_board_wake(const lk_board *board);
/* Adds a line for each distinct call that has this number, with the ranks that made it. */
void lk_board_describe(const lk_board *board, uint64_t sequence, lk_text *text);

/* A question mark stands for a number that its rank does not know, and agrees with any. */
bool lk_purposes_agree(const char *a, const char *b);
