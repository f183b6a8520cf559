#include "rendezvous/mirror.h"

#include "comm/group.h"

#include <string.h>

/* With this limit, no sum of sizes in bytes can overflow. */
static const int64_t most_elements = INT64_C(1) << 48;

static bool is_below(int value, int limit) { return value >= 0 && value < limit; }

static bool is_sound_shape(const lk_shape *shape) {
  if (!is_below(shape->ndim, LK_MAX_DIMS + 1)) return false;
  int64_t elements = 1;
  for (int dim = 0; dim < shape->ndim; dim++) {
    if (shape->size[dim] < 0 || shape->size[dim] > most_elements / elements) return false;
    elements *= LK_MAX(shape->size[dim], 1);
  }
  return true;
}

static bool are_sound_flags(const bool *flags, int count) {
  for (int i = 0; i < count; i++) {
    if (((const unsigned char *)flags)[i] > 1) return false;
  }
  return true;
}

static bool is_sound_call(lk_descriptor *call) {
  /* The purpose is compared, so it is only terminated, and not made printable. */
  call->purpose[sizeof call->purpose - 1] = '\0';
  lk_make_printable(call->site.text, sizeof call->site.text);
  return is_below((int)call->kind, LK_RECV + 1) && is_below((int)call->op, LK_PRODUCT + 1) &&
         is_below(call->peer, lk_job_size()) && is_below((int)call->dtype, LK_DTYPE_COUNT) &&
         are_sound_flags(&call->eager, 1) && are_sound_flags(&call->has_equal_parts, 1) &&
         (call->device_type == -1 || is_below(call->device_type, LK_DEVICE_TYPE_COUNT)) &&
         is_sound_shape(&call->shape);
}

/* The numbers in an activity need no check, because they are only ever compared. */
static bool are_sound_activity(lk_activity *activity) {
  lk_wait *wait = &activity->wait;
  lk_make_printable(wait->call, sizeof wait->call);
  lk_make_printable(activity->place, sizeof activity->place);
  for (int i = 0; i < LK_RECENT_CALLS; i++)
    lk_make_printable(activity->recent[i], sizeof activity->recent[i]);
  lk_make_printable(activity->shell.local_address, LK_LISTENER_TEXT);
  lk_make_printable(activity->shell.remote_address, LK_LISTENER_TEXT);
  return are_sound_flags(&activity->shell.held, 1) && are_sound_flags(&activity->shell.wants_prompt, 1) &&
         are_sound_flags(wait->awaited, LK_MAX_RANKS) && are_sound_flags(wait->needs, LK_MAX_RANKS) &&
         are_sound_flags(&wait->all_arrived, 1) && are_sound_flags(&wait->timed_out, 1) &&
         are_sound_flags(&activity->pauses_timeouts, 1);
}

/* Applies an update to the sender's row, which is `board->index`. Returns false if the update is damaged. */
static bool mirror_row(const lk_board *board, const lk_frame *frame) {
  lk_board_row *row = &board->rows[board->index];
  if (frame->type == LK_POST) {
    lk_post_update update;
    if (!lk_bytes_read(frame->body, &update, sizeof update) || update.sequence != atomic_load(&row->posted) ||
        !is_sound_call(&update.call) || update.seal != lk_post_seal(&update.call) ||
        !lk_board_may_overwrite(board, update.sequence))
      return false;
    lk_trail_note_call(&lk_job()->ranks[board->ranks[board->index]].trail, &update.call);
    lk_board_post(board, update.sequence, &update.call);
  } else if (frame->type == LK_VERIFIED) {
    lk_verified_update update;
    if (!lk_bytes_read(frame->body, &update, sizeof update) || update.count > atomic_load(&row->posted))
      return false;
    lk_board_mark_verified(board, update.count);
  } else if (frame->type == LK_DROPOUT) {
    lk_dropout_update update;
    if (!lk_bytes_read(frame->body, &update, sizeof update) || lk_board_dropout_reason(board, board->index))
      return false;
    lk_board_drop_out(board, lk_make_printable(update.dropout.text, sizeof update.dropout.text));
  } else {
    lk_note_update update;
    if (!lk_bytes_read(frame->body, &update, sizeof update) ||
        update.note.length > sizeof update.note.bytes || lk_board_note(board, board->index))
      return false;
    lk_board_leave_note(board, &update.note);
  }
  return true;
}

static lk_receipt mirror_board(int rank, const lk_frame *frame) {
  lk_channel_name name;
  const lk_board *mirror = NULL;
  if (frame->body.length < sizeof name) return LK_DAMAGED;
  memcpy(&name, frame->body.data, sizeof name);
  if (lk_group_mirror(name, &mirror) != LK_OK) return LK_DAMAGED;
  if (!mirror) return LK_TOO_EARLY;
  lk_board board = *mirror;
  for (board.index = 0; board.index < board.size; board.index++) {
    if (board.ranks[board.index] == rank) return mirror_row(&board, frame) ? LK_MIRRORED : LK_DAMAGED;
  }
  return LK_DAMAGED;
}

static lk_receipt mirror_status(int rank, const lk_frame *frame) {
  lk_status_update update;
  if (!lk_bytes_read(frame->body, &update, sizeof update) || !are_sound_activity(&update.activity))
    return LK_DAMAGED;
  lk_activity_write(&lk_job()->ranks[rank].activity, &update.activity);
  atomic_store(&lk_job()->ranks[rank].finishing, update.finishing != 0);
  return LK_MIRRORED;
}

static lk_receipt mirror_step(int rank, const lk_frame *frame) {
  lk_step_update update;
  if (!lk_bytes_read(frame->body, &update, sizeof update)) return LK_DAMAGED;
  lk_trail_note_step(&lk_job()->ranks[rank].trail, update.steps, &update.site);
  return LK_MIRRORED;
}

static lk_receipt mirror_end(int rank, const lk_frame *frame) {
  lk_end_update update;
  if (!lk_bytes_read(frame->body, &update, sizeof update)) return LK_DAMAGED;
  int blamed = update.cause.blames;
  if (!is_below(update.cause.rank, lk_job_size()) || blamed < -1 || blamed >= lk_job_size())
    return LK_DAMAGED;
  lk_make_printable(update.cause.text, sizeof update.cause.text);
  if (!update.failed) lk_job_mark(lk_job(), rank, LK_RANK_FINISHED);
  /* If the blamed rank still seems to run, its own link will bring a better report. */
  bool hearsay =
      update.is_victim && blamed >= 0 && atomic_load(&lk_job()->ranks[blamed].state) == LK_RANK_RUNNING;
  if (update.failed && !hearsay) lk_job_fail(rank, &update.cause);
  return LK_LAST;
}

lk_receipt lk_mirror(int rank, const lk_frame *frame) {
  switch (frame->type) {
  case LK_POST:
  case LK_VERIFIED:
  case LK_DROPOUT:
  case LK_NOTE: return mirror_board(rank, frame);
  case LK_STATUS: return mirror_status(rank, frame);
  case LK_STEP: return mirror_step(rank, frame);
  case LK_END: return mirror_end(rank, frame);
  default: return LK_DAMAGED;
  }
}
