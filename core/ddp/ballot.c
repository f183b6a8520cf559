/* The failure slot: a ballot that ends the last bucket. For each reason to fail a round it has a flag for
 * each rank and for each parameter. It is averaged with the gradients, so a round that works pays no
 * collective for it, and leaves it as zeros for the next. */
#include "ddp/state.h"

#include "base/first_failure.h"
#include "base/text.h"
#include "ddp/means.h"
#include "device/alarm.h"
#include "job/blame.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel vote_kernel = {.name = "alarm_vote"}, check_kernel = {.name = "alarm_check"};

static int group_size(const lk_reducer *reducer) { return lk_group_size(reducer->options.group); }

static int64_t section_of(const lk_reducer *reducer, lk_vote vote) {
  return (int64_t)vote * (group_size(reducer) + reducer->count);
}

int64_t lk_ballot_length(const lk_reducer *reducer) { return section_of(reducer, LK_VOTE_COUNT); }

static int64_t own_flag(const lk_reducer *reducer, lk_vote vote) {
  return section_of(reducer, vote) + lk_group_index(reducer->options.group);
}

static lk_device *device_of(const lk_reducer *reducer) { return reducer->layout.spare->storage->device; }

static lk_status run_alarm(lk_kernel *kernel, const lk_reducer *reducer, int64_t first) {
  const lk_tensor *ballot = reducer->layout.spare;
  lk_alarm_arguments arguments = {(char *)lk_tensor_data(ballot) + first * lk_dtype_size(ballot->dtype),
                                  ballot->numel - first, (int)ballot->dtype};
  return lk_kernel_run(kernel, device_of(reducer), LK_FLOAT32, &arguments);
}

/* Voting */

void lk_ballot_vote(lk_reducer *reducer, lk_vote vote, const lk_member *member) {
  reducer->round.has_voted = true;
  reducer->votes[own_flag(reducer, vote)] = 1;
  if (member)
    reducer->votes[section_of(reducer, vote) + group_size(reducer) + (member - reducer->members)] = 1;
}

void lk_ballot_vote_error(lk_reducer *reducer, const char *reason) {
  if (!reducer->round.reason) reducer->round.reason = strdup(reason);
  lk_ballot_vote(reducer, LK_VOTE_ERROR, NULL);
}

void *lk_ballot_error_flag(const lk_reducer *reducer) {
  const lk_tensor *ballot = reducer->layout.spare;
  return (char *)lk_tensor_data(ballot) + own_flag(reducer, LK_VOTE_ERROR) * lk_dtype_size(ballot->dtype);
}

lk_status lk_ballot_cast(lk_reducer *reducer) {
  if (!reducer->round.has_voted) {
    bool may_have_fault = !device_of(reducer)->table->host_memory;
    return may_have_fault ? run_alarm(&vote_kernel, reducer, own_flag(reducer, LK_VOTE_ERROR)) : LK_OK;
  }
  LK_AUTO lk_tensor *votes = NULL;
  LK_TRY(lk_tensor_new(&reducer->layout.spare->layout.shape, LK_FLOAT32, lk_device_cpu(), &votes));
  LK_TRY(lk_tensor_write(votes, reducer->votes));
  return lk_tensor_copy(reducer->layout.spare, votes);
}

lk_status lk_ballot_clear(lk_reducer *reducer) {
  memset(reducer->votes, 0, (size_t)lk_ballot_length(reducer) * sizeof *reducer->votes);
  return lk_tensor_fill(reducer->layout.spare, lk_scalar_integer(0));
}

/* Explaining */

typedef struct tally {
  int voters, first_rank;
  char ranks[256], names[2048];
  bool is_unanimous; /* each of those ranks named each of those parameters */
} tally;

static void count_section(const lk_reducer *reducer, const float *flags, tally *result) {
  int size = group_size(reducer);
  bool voted[LK_MAX_RANKS] = {0};
  result->voters = 0;
  for (int member = size - 1; member >= 0; member--) {
    if (flags[member] == 0) continue;
    voted[result->first_rank = lk_group_member(reducer->options.group, member)] = true;
    result->voters++;
  }
  if (result->voters == 0) return;
  lk_text ranks = lk_text_over(result->ranks, sizeof result->ranks);
  lk_text names = lk_text_over(result->names, sizeof result->names);
  lk_text_add_ranks(&ranks, voted, LK_MAX_RANKS);
  result->is_unanimous = true;
  for (int i = 0; i < reducer->count; i++) {
    if (flags[size + i] == 0) continue;
    lk_text_add(&names, "%s%s", names.length ? ", " : "", reducer->members[i].name);
    if (result->voters > 1 && lroundf(flags[size + i] * (float)size) != result->voters)
      result->is_unanimous = false;
  }
}

/* Collective, so only where every rank learns the outcome in the same call. */
static lk_status add_first_reason(const lk_reducer *reducer, lk_text *text) {
  const char *own = reducer->round.reason ? reducer->round.reason : "";
  LK_AUTO lk_tensor *sent = NULL;
  LK_AUTO lk_tensor *all = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {(int64_t)strlen(own) + 1}}, LK_UINT8, lk_device_cpu(), &sent));
  LK_TRY(lk_tensor_write(sent, own));
  lk_purpose purpose = lk_round_purpose(reducer, "why it failed");
  lk_request request = {.kind = LK_ALL_GATHER, .tensor = sent, .purpose = purpose.text};
  LK_TRY(lk_collective(reducer->options.group, &request, &all));
  const char *reasons = lk_tensor_data(all);
  int64_t first = 0;
  while (first < all->numel && reasons[first] == '\0') first++;
  lk_text_add(text, ": %.*s", (int)(all->numel - first), reasons + first);
  return LK_OK;
}

static lk_status explain(const lk_reducer *reducer, lk_vote vote, const tally *votes, bool is_late) {
  LK_TRY(lk_means_explain(reducer));
  char message[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(message, sizeof message);
  const char *some_of = votes->is_unanimous ? "" : "one or more of ";
  lk_text_add(&text, "DDP: on %s %s backward ", votes->ranks, is_late ? "an earlier" : "this");
  if (vote != LK_VOTE_ERROR) lk_job_blame(lk_job_rank()); /* every rank raises this, so it is told once */
  if (vote == LK_VOTE_ERROR) {
    lk_text_add(&text, "failed, so every rank has discarded its gradients");
    if (device_of(reducer)->table->host_memory) LK_TRY(add_first_reason(reducer, &text));
    if (!reducer->round.has_voted && votes->first_rank != lk_job_rank()) lk_job_blame(votes->first_rank);
  } else if (vote == LK_VOTE_UNUSED) {
    lk_text_add(&text,
                "gave no gradient to %s%s, so every rank has discarded its gradients. If the loss need not "
                "depend on every trainable parameter, wrap the model with find_unused_parameters = true",
                some_of, votes->names);
  } else if (vote == LK_VOTE_CHANGED) {
    lk_text_add(&text,
                "differed from the first in whether it used %s%s, so every rank has discarded its gradients. "
                "For a graph that changes, replace static_graph with find_unused_parameters = true",
                some_of, votes->names);
  } else {
    lk_text_add(
        &text, "gave a NaN or an infinity in the gradient of %s%s, so every rank has discarded its gradients",
        some_of, votes->names);
  }
  return LK_FAIL(LK_ERROR_AUTOGRAD, "%s", message);
}

/* Counting */

static lk_status count(lk_reducer *reducer, bool is_late, bool *outvoted) {
  LK_AUTO lk_tensor *copy = NULL;
  LK_TRY(lk_tensor_duplicate(reducer->layout.spare, LK_FLOAT32, lk_device_cpu(), &copy));
  reducer->has_unread_ballot = false;
  for (lk_vote vote = 0; vote < LK_VOTE_COUNT; vote++) {
    tally votes;
    count_section(reducer, (const float *)lk_tensor_data(copy) + section_of(reducer, vote), &votes);
    if (votes.voters == 0) continue;
    *outvoted = true;
    LK_TRY(lk_ballot_clear(reducer));
    return explain(reducer, vote, &votes, is_late);
  }
  return LK_OK;
}

lk_status lk_ballot_count(lk_reducer *reducer) {
  bool outvoted = false, is_late = reducer->round.label.kind == LK_NO_ROUND;
  lk_status status = count(reducer, is_late, &outvoted);
  if (!is_late) reducer->round.is_outvoted = outvoted;
  return status;
}

/* The alarm stopped every step on the device, so every reducer there that has not been checked discards. One
 * that is in a round keeps its ballot, which then fails that round. */
static void handle_fault(lk_device *device, lk_status fault) {
  lk_first_failure failure = {0};
  if (fault != LK_ERROR_AUTOGRAD) lk_first_failure_note(&failure, fault); /* this rank's own kernel */
  LK_AUTO_FREE char *plain = strdup(lk_error_message());
  /* Once a monitor has raised the alarm, every later ballot has votes, which would say less. */
  lk_first_failure_note(&failure, lk_monitors_report_alarm(device));
  bool outvoted = false;
  for (int pass = 0; pass < 2; pass++) {
    for (lk_reducer *reducer = LIST_FIRST(&lk_reducers), *next; reducer; reducer = next) {
      reducer->references++; /* counting allocates, and so may run the collector */
      if (reducer->has_unread_ballot && reducer->round.label.kind == LK_NO_ROUND &&
          device_of(reducer) == device) {
        if (pass == 0) lk_first_failure_note(&failure, count(reducer, true, &outvoted));
        if (pass == 1 && outvoted) lk_reducer_discard_gradients(reducer);
        reducer->has_unread_ballot = pass == 0;
      }
      next = LIST_NEXT(reducer, in_all);
      lk_reducer_release(reducer);
    }
  }
  if (lk_first_failure_end(&failure) == LK_OK && plain) lk_error_set("%s", plain);
}

void lk_ballot_handle_alarms(void) { lk_device_set_fault_handler(handle_fault); }

lk_status lk_ballot_count_later(lk_reducer *reducer) {
  lk_ballot_handle_alarms();
  reducer->has_unread_ballot = true;
  return run_alarm(&check_kernel, reducer, 0);
}
