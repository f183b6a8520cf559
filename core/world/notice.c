/* No rank sends to itself, so the board of that channel is free. Its note holds the rank's exit record
 * (exit_record.c), and the line in which a member would give its reason for dropping out holds the notice. */
#include "world/notice.h"

#include "comm/group.h"
#include "world/world.h"

#include <string.h>

static lk_status board_of(int rank, const lk_board **out) {
  static lk_board boards[LK_MAX_RANKS];
  lk_group *world = NULL;
  LK_TRY(lk_group_world(&world));
  LK_REQUIRE(rank >= 0 && rank < world->size, "there is no rank %d", rank);
  *out = &boards[rank];
  lk_channel_name name = {.group = world->ordinal, .channel = (uint32_t)(1 + rank * world->size + rank)};
  return boards[rank].rows ? LK_OK : lk_group_open_board(world, name, &boards[rank]);
}

lk_status lk_notice_post(const char *line) {
  LK_REQUIRE(strlen(line) < sizeof(lk_dropout_reason) && !strchr(line, '\n'), "a notice is one short line");
  const lk_board *board = NULL;
  LK_TRY(board_of(lk_job_rank(), &board));
  int everyone[LK_MAX_RANKS]; /* Listing every rank as a member sends the notice to every host. */
  for (int i = 0; i < lk_job_size(); i++) everyone[i] = (lk_job_rank() + i) % lk_job_size();
  lk_board_drop_out(&(lk_board){board->rows, everyone, lk_job_size(), 0, board->name}, line);
  return LK_OK;
}

lk_status lk_notice_of(int rank, const char **out) {
  const lk_board *board = NULL;
  LK_TRY(board_of(rank, &board));
  *out = lk_board_dropout_reason(board, 0);
  return LK_OK;
}
