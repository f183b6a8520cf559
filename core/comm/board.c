#include "comm/board.h"

#include "comm/observer.h"
#include "job/futex.h"
#include "job/job.h"

#include <stdio.h>
#include <string.h>

bool lk_board_has_room(const lk_board *board, uint64_t sequence) {
  for (int member = 0; member < board->size; member++) {
    if (atomic_load(&board->rows[member].verified) + LK_BOARD_DEPTH <= sequence) return false;
  }
  return true;
}

bool lk_board_may_overwrite(const lk_board *board, uint64_t sequence) {
  for (int member = 0; member < board->size; member++) {
    bool in_use = atomic_load(&board->rows[member].verified) + LK_BOARD_DEPTH <= sequence;
    if (in_use && lk_job_is_local(board->ranks[member])) return false;
  }
  return true;
}

void lk_board_wake(const lk_board *board) {
  for (int member = 0; member < board->size; member++) lk_futex_wake(&lk_job()->ranks[board->ranks[member]]);
}

static void report_change(const lk_board *board, lk_row_change change, uint64_t number) {
  if (lk_job_spans_hosts()) lk_comm_observer->row_changed(board, change, number);
}

void lk_board_post(const lk_board *board, uint64_t sequence, const lk_descriptor *call) {
  lk_board_row *row = &board->rows[board->index];
  row->ring[sequence % LK_BOARD_DEPTH] = *call;
  atomic_store(&row->posted, sequence + 1);
  report_change(board, LK_ROW_POSTED, sequence);
  /* Members are woken only when there is a result. Waking all of them on every post would cost the square of
   * their number. */
  lk_comparison comparison = lk_board_compare(board, sequence);
  if (comparison.complete || comparison.mismatched) lk_board_wake(board);
}

void lk_board_mark_verified(const lk_board *board, uint64_t count) {
  uint64_t before = atomic_exchange(&board->rows[board->index].verified, count);
  /* Other hosts need to hear of this only often enough to keep their copy of the ring from filling. */
  if (count % (LK_BOARD_DEPTH / 4) == 0) report_change(board, LK_ROW_VERIFIED, count);
  for (int member = 0; member < board->size; member++) {
    bool may_lack_room = atomic_load(&board->rows[member].posted) >= before + LK_BOARD_DEPTH;
    if (may_lack_room) lk_futex_wake(&lk_job()->ranks[board->ranks[member]]);
  }
}

void lk_board_leave_note(const lk_board *board, const lk_note *note) {
  lk_board_row *row = &board->rows[board->index];
  row->note = *note;
  atomic_store(&row->has_note, true);
  report_change(board, LK_ROW_NOTE, 0);
}

const lk_note *lk_board_note(const lk_board *board, int member) {
  return atomic_load(&board->rows[member].has_note) ? &board->rows[member].note : NULL;
}

void lk_board_drop_out(const lk_board *board, const char *reason) {
  lk_board_row *row = &board->rows[board->index];
  int headline = (int)strcspn(reason, "\n");
  if (headline > 0 && reason[headline - 1] == ':') headline--;
  snprintf(row->dropout.text, sizeof row->dropout.text, "%.*s", headline, reason);
  atomic_store(&row->has_dropped_out, true);
  report_change(board, LK_ROW_DROPOUT, 0);
  lk_board_wake(board);
}

const char *lk_board_dropout_reason(const lk_board *board, int member) {
  return atomic_load(&board->rows[member].has_dropped_out) ? board->rows[member].dropout.text : NULL;
}

const lk_descriptor *lk_board_entry(const lk_board *board, int member, uint64_t sequence) {
  lk_board_row *row = &board->rows[member];
  return atomic_load(&row->posted) > sequence ? &row->ring[sequence % LK_BOARD_DEPTH] : NULL;
}

bool lk_purposes_agree(const char *a, const char *b) {
  if (strcmp(a, b) == 0) return true;
  while (*a && *b) {
    if (*a != *b && *a != '?' && *b != '?') return false;
    size_t in_a = *a == '?' || *b != '?' ? 1 : strspn(a, "0123456789");
    size_t in_b = *b == '?' || *a != '?' ? 1 : strspn(b, "0123456789");
    if (in_a == 0 || in_b == 0) return false;
    a += in_a;
    b += in_b;
  }
  return *a == *b;
}

/* Sites, and the row counts of a gather, may differ between ranks, so they are not compared. */
static bool agree(const lk_descriptor *a, const lk_descriptor *b) {
  /* A channel between two ranks holds only sends and their recvs. */
  bool paired = a->kind == LK_SEND || a->kind == LK_RECV;
  if (!paired && (a->kind != b->kind || a->op != b->op || a->peer != b->peer)) return false;
  if (!lk_purposes_agree(a->purpose, b->purpose) || a->captured_as != b->captured_as) return false;
  if (a->checksum != b->checksum || a->has_equal_parts != b->has_equal_parts) return false;
  if (a->kind == LK_SCATTER)
    return a->device_type == b->device_type || a->device_type < 0 || b->device_type < 0;
  if (a->device_type != b->device_type || a->dtype != b->dtype || a->shape.ndim != b->shape.ndim)
    return false;
  for (int dim = lk_collective_gathers(a->kind) && !a->has_equal_parts; dim < a->shape.ndim; dim++) {
    if (a->shape.size[dim] != b->shape.size[dim]) return false;
  }
  return true;
}

lk_comparison lk_board_compare(const lk_board *board, uint64_t sequence) {
  const lk_descriptor *reference = lk_board_entry(board, board->index, sequence);
  lk_comparison comparison = {.complete = true};
  for (int member = 0; member < board->size; member++) {
    const lk_descriptor *call = lk_board_entry(board, member, sequence);
    comparison.complete = comparison.complete && call;
    if (!call) continue;
    comparison.any_eager = comparison.any_eager || call->eager;
    comparison.mismatched = comparison.mismatched || !agree(reference, call);
    /* A scatter with no tensor agrees with any device, so the others are compared with one that has a
     * tensor. */
    if (reference->device_type < 0) reference = call;
  }
  return comparison;
}

typedef struct line {
  char text[640];
} line;

static line describe_member(const lk_board *board, int member, uint64_t sequence) {
  line result;
  lk_text text = lk_text_over(result.text, sizeof result.text);
  const lk_descriptor *call = lk_board_entry(board, member, sequence);
  const lk_rank_status *status = &lk_job()->ranks[board->ranks[member]];
  int state = atomic_load(&status->state);
  bool has_finished =
      state == LK_RANK_FINISHED || (state == LK_RANK_RUNNING && atomic_load(&status->finishing));
  if (call)
    lk_descriptor_describe(call, &text);
  else
    lk_text_add(&text, "has not arrived%s", has_finished ? ", and has finished" : "");
  return result;
}

void lk_board_describe(const lk_board *board, uint64_t sequence, lk_text *text) {
  bool told[LK_MAX_RANKS] = {0};
  for (int member = 0; member < board->size; member++) {
    if (told[member]) continue;
    line call = describe_member(board, member, sequence);
    bool ranks[LK_MAX_RANKS] = {0};
    ranks[board->ranks[member]] = true;
    for (int other = member + 1; other < board->size; other++) {
      if (told[other] || strcmp(describe_member(board, other, sequence).text, call.text) != 0) continue;
      told[other] = ranks[board->ranks[other]] = true;
    }
    lk_text_add(text, "\n  ");
    lk_text_add_ranks(text, ranks, LK_MAX_RANKS);
    lk_text_add(text, ": %s", call.text);
  }
}
