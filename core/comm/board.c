#include "comm/board.h"

#include "comm/hosts/bridge.h"
#include "comm/job.h"
#include "device/table.h"

#include <stdio.h>
#include <string.h>

#define NAME(value, name) name,
static const char *const kind_names[] = {LK_COLLECTIVES(NAME)}, *const op_names[] = {LK_REDUCE_OPS(NAME)};

const char *lk_collective_name(lk_collective_kind kind) { return kind_names[kind]; }

bool lk_collective_reduces(lk_collective_kind kind) {
  return kind == LK_ALL_REDUCE || kind == LK_REDUCE || kind == LK_REDUCE_SCATTER;
}

const char *lk_collective_peer_role(lk_collective_kind kind) {
  if (kind == LK_BROADCAST || kind == LK_SCATTER || kind == LK_RECV) return "src";
  return kind == LK_REDUCE || kind == LK_GATHER || kind == LK_SEND ? "dst" : NULL;
}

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

void lk_board_ring(const lk_board *board) {
  for (int member = 0; member < board->size; member++) lk_bell_ring(&lk_job()->ranks[board->ranks[member]]);
}

void lk_board_post(const lk_board *board, uint64_t sequence, const lk_descriptor *call) {
  lk_board_row *row = &board->rows[board->index];
  row->ring[sequence % LK_BOARD_DEPTH] = *call;
  atomic_store(&row->posted, sequence + 1);
  if (lk_job_spans_hosts()) {
    lk_post_update update = {board->name, sequence, *call, lk_post_seal(call)};
    lk_bridge_send(board, LK_POST, LK_BYTES_OF(update));
  }
  /* Waking everyone on every arrival would cost the square of the number of ranks. */
  lk_verdict verdict = lk_board_compare(board, sequence);
  if (verdict.complete || verdict.mismatched) lk_board_ring(board);
}

void lk_board_mark_verified(const lk_board *board, uint64_t count) {
  uint64_t before = atomic_exchange(&board->rows[board->index].verified, count);
  if (count % (LK_BOARD_DEPTH / 4) == 0) { /* often enough to keep the ring from filling */
    lk_verified_update update = {board->name, count};
    lk_bridge_send(board, LK_VERIFIED, LK_BYTES_OF(update));
  }
  for (int member = 0; member < board->size; member++) {
    bool may_lack_room = atomic_load(&board->rows[member].posted) >= before + LK_BOARD_DEPTH;
    if (may_lack_room) lk_bell_ring(&lk_job()->ranks[board->ranks[member]]);
  }
}

void lk_board_leave_note(const lk_board *board, const lk_note *note) {
  lk_board_row *row = &board->rows[board->index];
  row->note = *note;
  atomic_store(&row->has_note, true);
  lk_note_update update = {board->name, *note};
  lk_bridge_send(board, LK_NOTE, LK_BYTES_OF(update));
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
  lk_dropout_update update = {board->name, row->dropout};
  lk_bridge_send(board, LK_DROPOUT, LK_BYTES_OF(update));
  lk_board_ring(board);
}

const char *lk_board_dropout_reason(const lk_board *board, int member) {
  return atomic_load(&board->rows[member].has_dropped_out) ? board->rows[member].dropout.text : NULL;
}

const lk_descriptor *lk_board_entry(const lk_board *board, int member, uint64_t sequence) {
  lk_board_row *row = &board->rows[member];
  return atomic_load(&row->posted) > sequence ? &row->ring[sequence % LK_BOARD_DEPTH] : NULL;
}

/* A question mark stands for a number that its rank does not know, and agrees with any. */
static bool purposes_agree(const char *a, const char *b) {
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

/* Lines and a gather's row counts are reported, not compared. */
static bool agree(const lk_descriptor *a, const lk_descriptor *b) {
  bool paired = a->kind == LK_SEND || a->kind == LK_RECV; /* a pair's board holds nothing else */
  if (!paired && (a->kind != b->kind || a->op != b->op || a->peer != b->peer)) return false;
  if (!purposes_agree(a->purpose, b->purpose) || a->recorded_as != b->recorded_as) return false;
  if (a->kind == LK_SCATTER)
    return a->device_type == b->device_type || a->device_type < 0 || b->device_type < 0;
  if (a->device_type != b->device_type || a->dtype != b->dtype || a->shape.ndim != b->shape.ndim)
    return false;
  for (int dim = a->kind == LK_ALL_GATHER || a->kind == LK_GATHER; dim < a->shape.ndim; dim++) {
    if (a->shape.size[dim] != b->shape.size[dim]) return false;
  }
  return true;
}

lk_verdict lk_board_compare(const lk_board *board, uint64_t sequence) {
  const lk_descriptor *reference = lk_board_entry(board, board->index, sequence);
  lk_verdict verdict = {.complete = true};
  for (int member = 0; member < board->size; member++) {
    const lk_descriptor *call = lk_board_entry(board, member, sequence);
    verdict.complete = verdict.complete && call;
    if (!call) continue;
    verdict.any_eager = verdict.any_eager || call->eager;
    verdict.mismatched = verdict.mismatched || !agree(reference, call);
    if (reference->device_type < 0) reference = call; /* a scatter with no tensor agrees with too much */
  }
  return verdict;
}

void lk_descriptor_describe(const lk_descriptor *call, lk_text *text) {
  const char *role = lk_collective_peer_role(call->kind);
  bool has_tensor = call->device_type >= 0;
  lk_text_add(text, "%s(", kind_names[call->kind]);
  if (has_tensor) lk_text_add(text, "%s %s", lk_dtype_name(call->dtype), LK_SHAPE_TEXT(&call->shape));
  if (call->device_type > LK_DEVICE_CPU)
    lk_text_add(text, " on %s", lk_device_type_name((lk_device_type)call->device_type));
  if (lk_collective_reduces(call->kind)) lk_text_add(text, ", op = %s", op_names[call->op]);
  if (role) lk_text_add(text, "%s%s = %d", has_tensor ? ", " : "", role, call->peer);
  lk_text_add(text, ")");
  if (call->purpose[0]) lk_text_add(text, " for %s", call->purpose);
  if (call->site.text[0]) lk_text_add(text, " at %s", call->site.text);
  if (call->recorded_as) lk_text_add(text, " (captured as call %llu)", (unsigned long long)call->recorded_as);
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
