/* The inside of a group. Its calls travel in lanes: one for the collectives, and one for each sender and
 * receiver. A lane has a board, keeps its calls in order, and connects to a transport for each type of device
 * it meets. */
#pragma once

#include "comm/board.h"
#include "comm/job.h"
#include "comm/transport.h"

typedef struct lk_lane {
  lk_board board;
  int pair[2];   /* the board's ranks, in a lane between two */
  bool is_typed; /* its epoch is a prompt's */
  void *shared;
  lk_link links[LK_DEVICE_TYPE_COUNT]; /* connected once `device` is set */

  /* The rest is guarded by the progress lock. */
  uint64_t submitted, posted, verified; /* a call is posted once the board has room */
  double mismatch_since;                /* when the oldest unverified call was first seen to differ, or 0 */
  lk_work *first, *last;                /* unfinished, oldest first */
  lk_work *first_unposted, *first_unverified; /* among those, or NULL */
  struct {
    int64_t number;      /* that of the latest call, or 0 if it was in no series */
    uint64_t first_call; /* every later one is in the series too */
    char *mismatch;      /* the report, once one of them was a mismatch */
  } series;
  char *failure; /* set once members may be out of step; every call then fails with it */
  bool broken;
  struct lk_lane *next, *next_in_group;
} lk_lane;

struct lk_group {
  int size, index, numbers_given;
  uint32_t ordinal; /* among all groups, from 0 */
  int ranks[LK_MAX_RANKS];
  size_t offset;    /* of its region in the job's memory */
  lk_lane *lanes;   /* made on first use; the last one used is first */
  lk_lane *mirrors; /* the porter's thread alone uses these, and only for their boards */
  struct lk_group *next;
};

const lk_transport *lk_transport_for(lk_device_type type);
/* The lane for a kind of call. `peer` is a member. */
lk_status lk_group_lane(lk_group *group, lk_collective_kind kind, int peer, lk_lane **out);
/* The board of the lane that holds a connected link. */
const lk_board *lk_link_board(const lk_link *link);
/* For the porter's thread: the board of any lane, or NULL if this rank has yet to make its group. */
lk_status lk_group_mirror(lk_lane_name name, const lk_board **out);
/* Maps the board of a lane that carries no calls. */
lk_status lk_group_open_board(const lk_group *group, lk_lane_name name, lk_board *out);
/* The member that a rank of the world is. */
lk_status lk_group_find(const lk_group *group, int64_t rank, const char *role, int *member);
