/* How a reducer follows a backward: tags on the model's outputs enlist it, and the engine then drives its
 * round. The engine has already found every node, so unused parameters are known before any has run. */
#include "ddp/state.h"

#include "autograd/in_place.h"
#include "autograd/run.h"

#include <stdio.h>

static bool is_frozen(const lk_member *member) { return lk_node_leaf(member->leaf)->frozen; }

static bool share_group(const lk_observer *a, const lk_observer *b) {
  return b && ((const lk_reducer *)a)->options.group == ((const lk_reducer *)b)->options.group;
}

/* The wrappers of one group fail together, since the same ranks read their ballots. Others must be told. */
static void vote(lk_reducer *reducer, const lk_run *run, lk_vote cause, const lk_member *member) {
  lk_ballot_vote(reducer, cause, member);
  for (lk_observer *other = lk_run_observers(run); other; other = other->next) {
    if (share_group(&reducer->observer, other)) continue;
    char reason[512];
    snprintf(reason, sizeof reason, "it %s %s, in another wrapper; see find_unused_parameters",
             cause == LK_VOTE_UNUSED ? "gave no gradient to" : "changed whether it uses", member->name);
    lk_ballot_vote_error((lk_reducer *)other, reason);
  }
}

/* A parameter outside the wrapper that trains on the same loss is compared too, once it is stepped. */
static void introduce_monitor(const lk_monitor *monitor, const lk_run *run) {
  for (size_t i = 0; monitor && monitor->members > 1 && i < run->task_count; i++) {
    lk_leaf *leaf = lk_node_leaf(run->tasks[i].node);
    if (leaf) leaf->slot.met_monitor = monitor->options.id;
  }
}

/* A rank that votes still runs its backward, so that any collective in it finds its peers. */
static lk_status begin(lk_observer *observer, const lk_run *run) {
  lk_reducer *reducer = (lk_reducer *)observer;
  const lk_reducer_options *options = &reducer->options;
  bool all_must_be_used = !options->find_unused_parameters && !options->static_graph;
  for (lk_member *member = reducer->members; member < reducer->members + reducer->count; member++) {
    bool reached = lk_run_reaches(run, member->leaf) && !is_frozen(member);
    member->expected = member->expected && !is_frozen(member);
    member->reached = reached || lk_slot_of(member)->unreduced;
    member->used = member->reached || (member->expected && all_must_be_used);
    if (!member->expected) continue;
    if (all_must_be_used && !reached) vote(reducer, run, LK_VOTE_UNUSED, member);
    if (member->habit == (member->reached ? LK_HABIT_UNUSED : LK_HABIT_USED))
      vote(reducer, run, LK_VOTE_CHANGED, member);
  }
  introduce_monitor(options->monitor, run);
  lk_round_begin(reducer, LK_BACKWARD_ROUND);
  for (int i = 0; i < reducer->count; i++) LK_TRY(lk_reducer_check_slot(reducer, &reducer->members[i]));
  return LK_OK;
}

static lk_status ready(lk_observer *observer, const lk_run *run, bool *finished) {
  lk_reducer *reducer = (lk_reducer *)observer;
  lk_round *round = &reducer->round;
  for (; round->launched < reducer->layout.bucket_count; round->ready_members = 0) {
    const lk_bucket *bucket = &reducer->layout.buckets[round->launched];
    for (; round->ready_members < bucket->count; round->ready_members++) {
      if (lk_run_awaits(run, lk_member_at(reducer, bucket, round->ready_members)->leaf)) return LK_OK;
    }
    /* The group's very last bucket carries the last chance to tell its ranks of a failure. */
    bool is_very_last =
        round->launched == reducer->layout.bucket_count - 1 && !share_group(observer, observer->next);
    if (is_very_last && !lk_run_is_over(run)) return LK_OK;
    LK_TRY(lk_round_launch_next(reducer));
  }
  *finished = true;
  return LK_OK;
}

static lk_status abandon(lk_observer *observer, const char *reason) {
  return lk_round_abandon((lk_reducer *)observer, reason);
}

static lk_status settle(lk_observer *observer) {
  lk_status status = lk_round_settle((lk_reducer *)observer);
  for (lk_observer *other = lk_run_observers(observer->run); other && status != LK_OK; other = other->next) {
    if (share_group(observer, other)) ((lk_reducer *)other)->round.has_failed = true;
  }
  return status;
}

static lk_status end(lk_observer *observer, const lk_run *run, bool succeeded) {
  lk_reducer *reducer = (lk_reducer *)observer;
  succeeded = succeeded && !reducer->round.has_failed;
  for (lk_member *member = reducer->members; member < reducer->members + reducer->count; member++) {
    if (succeeded && member->expected && reducer->options.static_graph)
      member->habit = member->reached ? LK_HABIT_USED : LK_HABIT_UNUSED;
    member->expected = false;
  }
  return lk_round_end(reducer, run, succeeded);
}

typedef struct tag {
  lk_reducer *reducer;
  bool *trainable; /* by member, at forward */
} tag;

const void *lk_reducer_scope_key(const lk_reducer *reducer) { return reducer; }

static bool is_paused(const lk_reducer *reducer) { return lk_scope_find(reducer) != NULL; }

static lk_status tag_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)node;
  return lk_tensor_share(grad[0], &into[0]);
}

static lk_status tag_reached(lk_node *node, lk_run *run) {
  static const lk_observer_type type = {begin, ready, abandon, settle, end};
  const tag *state = node->state;
  lk_reducer *reducer = state->reducer;
  if (is_paused(reducer)) return LK_OK;
  if (reducer->observer.run != run) {
    if (lk_reducer_check_idle(reducer) != LK_OK) {
      return LK_FAIL(
          LK_ERROR_AUTOGRAD,
          "DDP: a backward through this wrapper started inside another; run the inner one in no_sync");
    }
    reducer->observer.type = &type;
    lk_run_observe(run, &reducer->observer);
  }
  for (int i = 0; i < reducer->count; i++) reducer->members[i].expected |= state->trainable[i];
  return LK_OK;
}

static void tag_destroy(lk_node *node) {
  const tag *state = node->state;
  free(state->trainable);
  lk_reducer_release(state->reducer);
}

lk_status lk_reducer_tag(lk_reducer *reducer, lk_tensor *output, lk_tensor **out) {
  static const lk_node_type type = {"DDP",       sizeof(tag), tag_backward,
                                    tag_destroy, tag_reached, .is_linear = true};
  if (is_paused(reducer) || !lk_graph_needed(&output, 1)) return lk_tensor_share(output, out);
  LK_AUTO_FREE bool *trainable = NULL;
  LK_TRY(LK_NEW(trainable, reducer->count));
  bool any = false;
  for (int i = 0; i < reducer->count; i++) any |= trainable[i] = !is_frozen(&reducer->members[i]);
  if (!any) return lk_tensor_share(output, out);

  LK_AUTO lk_tensor *alias = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_in_place_stand_in(output, &alias));
  LK_TRY(lk_node_record(&type, &output, 1, alias, &node));
  *(tag *)node->state = (tag){reducer, trainable};
  trainable = NULL;
  reducer->references++;
  return lk_tensor_move(&alias, out);
}
