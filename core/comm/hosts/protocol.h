/* What a rank sends on its link to a porter. Nothing comes back. A link within a host carries only ARRIVE,
 * which is answered with the job's memory, and is otherwise there to close when either process dies. */
#pragma once

#include "comm/board.h"
#include "comm/job.h"

typedef enum lk_news { LK_ARRIVE, LK_POST, LK_VERIFIED, LK_NOTE, LK_STATUS, LK_END } lk_news;

/* ARRIVE is the rank, as an int32_t. The next three are about the sender's own row of a board, and start with
 * the lane's name. */

typedef struct lk_post_news {
  lk_lane_name lane;
  uint64_t sequence;
  lk_descriptor call;
} lk_post_news;

typedef struct lk_verified_news {
  lk_lane_name lane;
  uint64_t count;
} lk_verified_news;

typedef struct lk_note_news {
  lk_lane_name lane;
  lk_note note;
} lk_note_news;

typedef struct lk_status_news {
  int64_t finishing;
  lk_activity activity;
} lk_status_news;

typedef struct lk_end_news {
  int32_t failed;
  lk_cause cause; /* of the first failure that the sender knows */
} lk_end_news;

enum { LK_MAX_NEWS_BYTES = 1 << 17 };
_Static_assert(sizeof(lk_note_news) <= LK_MAX_NEWS_BYTES && sizeof(lk_status_news) <= LK_MAX_NEWS_BYTES,
               "all news fits");
