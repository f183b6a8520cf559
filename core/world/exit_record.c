#include "world/exit_record.h"

#include "base/threads.h"
#include "comm/group.h"
#include "world/world.h"

#include <string.h>

/* No rank sends to itself, so the board of that channel is free to hold its exit record as a note. The note
 * is left on a board that lists the whole world as its members, which sends it to every host. */
static lk_status board_of(int rank, lk_board *out) {
  lk_group *world = NULL;
  LK_TRY(lk_group_world(&world));
  lk_channel_name name = {.group = world->ordinal, .channel = (uint32_t)(1 + rank * world->size + rank)};
  return lk_group_open_board(world, name, out);
}

lk_status lk_exit_record_publish(const char *bytes, size_t length) {
  static lk_note note;
  _Static_assert(sizeof note.bytes == LK_EXIT_RECORD_BYTES, "an exit record is a note");
  LK_REQUIRE(length <= LK_EXIT_RECORD_BYTES, "an exit record cannot hold %zu bytes", length);
  note.length = length;
  memcpy(note.bytes, bytes, length);
  lk_board board;
  LK_TRY(board_of(lk_job_rank(), &board));
  int everyone[LK_MAX_RANKS];
  for (int i = 0; i < lk_job_size(); i++) everyone[i] = (lk_job_rank() + i) % lk_job_size();
  lk_board_leave_note(&(lk_board){board.rows, everyone, lk_job_size(), 0, board.name}, &note);
  return LK_OK;
}

static bool may_yet_leave_one(int rank) {
  for (int other = 0; other < lk_job_size(); other++) {
    if (atomic_load(&lk_job()->ranks[other].state) == LK_RANK_FAILED) return false;
  }
  return atomic_load(&lk_job()->ranks[rank].state) == LK_RANK_RUNNING;
}

lk_status lk_exit_record_of(int rank, const char **out, size_t *length) {
  lk_board board;
  LK_TRY(board_of(rank, &board));
  for (int64_t attempt = 0; !lk_job_is_local(rank) && !lk_board_note(&board, 0) && may_yet_leave_one(rank);
       attempt++)
    lk_clock_back_off(attempt, 0.05);
  const lk_note *note = lk_board_note(&board, 0);
  *out = note ? note->bytes : NULL;
  *length = note ? note->length : 0;
  return LK_OK;
}
