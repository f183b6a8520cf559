/* A bucket overtakes a node if it is launched before that node has run. It never overtakes one that may
 * communicate in the reducer's own group, because the ranks may have the bucket ready at different points,
 * and a group's calls pair by their order.
 *
 * On the CPU it overtakes any other, since a launch does not block and any wait advances every group.
 *
 * NCCL may deadlock unless all ranks launch in one order, even across groups. On a GPU a bucket therefore
 * overtakes only the nodes of groups that include the reducer's, so that every member of that has them, and
 * only if all members would launch it after the same number of those nodes. These numbers are a rank's plan.
 * The hosts compare their plans before any node runs, and wait for every node if the plans differ. */
#include "ddp/state.h"

#include "autograd/run.h"
#include "base/hash.h"

static bool is_including(const lk_reducer *reducer, const lk_group *group) {
  return group && group != reducer->options.group && lk_group_includes(group, reducer->options.group);
}

bool lk_overtaking_allows(const lk_observer *observer, const lk_group *group) {
  const lk_reducer *reducer = (const lk_reducer *)observer;
  if (reducer->reduction.overtaking == LK_OVERTAKES_ALL) return group != reducer->options.group;
  return reducer->reduction.overtaking == LK_OVERTAKES_INCLUDING && is_including(reducer, group);
}

static bool has_bucket_on_gpu(const lk_reducer *reducer) {
  for (int i = 0; i < reducer->layout.bucket_count; i++) {
    if (!reducer->layout.buckets[i].buffer->storage->device->table->host_memory) return true;
  }
  return false;
}

/* A task's stage is the number of nodes of including groups that have run once it has. This returns their
 * total, and gives the stage of the last task that the buckets must wait for. */
static size_t find_stages(const lk_reducer *reducer, const lk_run *run, size_t *stages, size_t *earliest) {
  size_t stage = 0;
  for (size_t i = 0; i < run->task_count; i++) {
    const task *current = &run->tasks[i];
    bool is_overtaken = current->communicates && is_including(reducer, current->group);
    stage += is_overtaken;
    if (!lk_node_leaf(current->node)) stages[i] = stage;
    if (current->communicates && !is_overtaken) *earliest = LK_MAX(*earliest, stages[i]);
    /* A leaf runs just after the last node that leads to it. */
    for (int input = 0; input < current->node->input_count; input++) {
      const lk_node *source = current->node->inputs[input].node;
      if (source) stages[source->task] = stage;
    }
  }
  return stage;
}

/* Returns a positive hash of the plan, or 0 if there is nothing to overtake. It covers the wrappers that go
 * before this one too, since its buckets follow theirs. */
static int64_t hash_plan(const lk_reducer *reducer, const lk_run *run, size_t *stages) {
  size_t stage = 0, total = find_stages(reducer, run, stages, &stage);
  uint64_t hash = lk_hash_add(LK_HASH_START, &total, sizeof total);
  for (const lk_observer *each = lk_run_observers(run); each != reducer->observer.next; each = each->next) {
    const lk_reducer *wrapper = (const lk_reducer *)each;
    for (int i = 0; i < wrapper->layout.bucket_count; i++) {
      const lk_bucket *bucket = &wrapper->layout.buckets[i];
      for (int place = 0; place < bucket->count; place++) {
        const lk_node *leaf = lk_bucket_parameter(wrapper, bucket, place)->leaf;
        if (lk_run_reaches(run, leaf)) stage = LK_MAX(stage, stages[leaf->task]);
      }
      hash = lk_hash_add(hash, &stage, sizeof stage);
    }
  }
  return total > 0 ? (int64_t)(hash >> 1 | 1) : 0;
}

static lk_status compare_plans(lk_reducer *reducer, const lk_run *run) {
  LK_AUTO_FREE size_t *stages = NULL;
  LK_AUTO lk_tensor *shared = NULL;
  LK_TRY(LK_NEW(stages, run->task_count));
  LK_TRY(lk_tensor_new(&(lk_shape){1, {2}}, LK_INT64, lk_device_cpu(), &shared));
  int64_t *extremes = lk_tensor_data(shared);
  extremes[0] = hash_plan(reducer, run, stages);
  extremes[1] = -extremes[0];
  lk_purpose purpose = lk_reduction_purpose(reducer, "when buckets start");
  lk_request request = {.kind = LK_ALL_REDUCE,
                        .tensor = shared,
                        .op = LK_MAX_OP,
                        .is_unasked = true,
                        .is_not_replayed = true,
                        .purpose = purpose.text,
                        .checksum = purpose.checksum};
  LK_TRY(lk_collective(reducer->options.group, &request, NULL));
  reducer->has_nothing_to_overtake = extremes[0] == 0;
  if (extremes[0] == -extremes[1]) reducer->reduction.overtaking = LK_OVERTAKES_INCLUDING;
  return LK_OK;
}

lk_status lk_overtaking_decide(lk_reducer *reducer, const lk_run *run) {
  /* The roll call of a join blocks, and a hook may block or use any group. */
  if (reducer->join.depth > 0 || reducer->averaging == LK_AVERAGE_BY_HOOK) return LK_OK;
  if (!has_bucket_on_gpu(reducer) || lk_group_size(reducer->options.group) == 1) {
    reducer->reduction.overtaking = LK_OVERTAKES_ALL;
    return LK_OK;
  }
  if (reducer->has_nothing_to_overtake || !lk_group_is_included(reducer->options.group)) return LK_OK;
  lk_status status = compare_plans(reducer, run);
  reducer->reduction.is_out_of_step = status != LK_OK;
  return status;
}
