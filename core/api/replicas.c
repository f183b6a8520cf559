#include "api/replicas.h"

#include "base/hash.h"
#include "base/text.h"
#include "world/exit_record.h"

#include <string.h>

enum {
  FIRST_HINT_SLOT = LK_FIRST_BUFFER_SLOT, /* there are no buffers */
  FIRST_PARAMETER_SLOT = FIRST_HINT_SLOT + LK_HINT_SLOTS,
  MOST_ENTRIES = 256 /* in a summary. In a model with more parameters, neighbours share an entry */
};
_Static_assert((int)LK_SETTING_COUNT <= (int)LK_HINT_SLOTS, "each setting needs a hint slot");

/* A monitor with its names. It outlives its reducer, whose graphs may still report and whose last step is
 * compared at exit, but it holds no parameter by then. */
typedef struct watched_model {
  lk_monitor *monitor;
  int64_t id;
  lk_group *group;
  uint32_t key; /* the same on all ranks */
  int count;
  struct watched_model *older;
  char *names[];
} watched_model;

static watched_model *newest;

/* Reports */

/* Adds "ranks 0, 2 and rank 1", for the members that agree with the first and those that do not. */
static void add_parties(lk_text *text, const lk_group *group, const uint32_t *digests) {
  bool agrees[LK_MAX_RANKS] = {0}, differs[LK_MAX_RANKS] = {0}, has_two = false;
  for (int member = 0; member < lk_group_size(group); member++) {
    bool is_same = digests[member] == digests[0];
    (is_same ? agrees : differs)[lk_group_member(group, member)] = true;
    has_two |= !is_same;
  }
  lk_text_add_ranks(text, agrees, LK_MAX_RANKS);
  if (!has_two) return;
  lk_text_add(text, " and ");
  lk_text_add_ranks(text, differs, LK_MAX_RANKS);
}

static const char advice[] =
    "Every rank must start from the same values, as after an LK_BROADCAST, and change them "
    "in the same way. If they are meant to differ, set the reducer's allow_unsynced_step";

static void explain_refusal(lk_text *text, const watched_model *model, int slot) {
  bool origins[LK_MAX_RANKS] = {0};
  uint32_t longest = 0;
  int size = lk_group_size(model->group);
  for (int member = 0; member < size; member++)
    longest = LK_MAX(longest, lk_monitor_member_finding(model->monitor, member).streak);
  for (int member = 0; member < size; member++)
    origins[lk_group_member(model->group, member)] =
        lk_monitor_member_finding(model->monitor, member).streak == longest;
  lk_text_add(text, "the gradient of %s holds a NaN or an infinity",
              model->names[slot - FIRST_PARAMETER_SLOT]);
  if (longest > 0) {
    lk_text_add(text, ", which arose on ");
    lk_text_add_ranks(text, origins, LK_MAX_RANKS);
  }
  lk_text_add(
      text, ", so the step was not applied. Look for bad rows in that batch, or for a rate that is too high. "
            "To step all the same, set the reducer's allow_nonfinite_step");
}

static void explain_fault(lk_text *text, const watched_model *model) {
#define NAME(name) #name,
  static const char *const settings[] = {LK_STEP_SETTINGS(NAME)};
  int parameter = 0;
  while (parameter + 1 < model->count &&
         !lk_monitor_slot_finding(model->monitor, FIRST_PARAMETER_SLOT + parameter).is_fault)
    parameter++;
  uint32_t digests[LK_MAX_RANKS] = {0};
  for (int member = 0; member < lk_group_size(model->group); member++)
    digests[member] = lk_monitor_member_finding(model->monitor, member).total;
  lk_text_add(text, "parameter %s differs between ", model->names[parameter]);
  add_parties(text, model->group, digests);
  for (int hint = 0; hint < LK_SETTING_COUNT; hint++) {
    if (!lk_monitor_slot_finding(model->monitor, FIRST_HINT_SLOT + hint).post_step_differs) continue;
    lk_text_add(text, ", because the optimizer's %s differed", settings[hint]);
    break;
  }
  lk_text_add(text, ". %s", advice);
}

static lk_status explain(int64_t id, bool together, bool is_late) {
  (void)together;
  const watched_model *model = newest;
  while (model->id != id) model = model->older;
  char buffer[2048];
  lk_text text = lk_text_over(buffer, sizeof buffer);
  if (is_late) lk_text_add(&text, "no step has been applied since the device found that ");
  int refused = lk_monitor_refused_slot(model->monitor);
  if (refused >= 0)
    explain_refusal(&text, model, refused);
  else
    explain_fault(&text, model);
  lk_error_set("%s", buffer);
  return LK_OK;
}

/* Making a reducer */

/* Members make a group's reducers in the same order, so the key follows from the previous one. */
static uint32_t next_key(const lk_group *group) {
  for (const watched_model *model = newest; model; model = model->older) {
    if (model->group == group) return model->key + 1;
  }
  uint64_t hash = LK_HASH_START;
  for (int member = 0; member < lk_group_size(group); member++)
    hash = lk_hash_add(hash, &(int){lk_group_member(group, member)}, sizeof(int));
  return (uint32_t)(hash >> 32);
}

static void free_model(watched_model *model) {
  lk_monitor_release(model->monitor);
  for (int i = 0; i < model->count; i++) free(model->names[i]);
  free(model);
}

lk_status lk_replicas_new_reducer(const lk_tensor_list *parameters, const char *const *names,
                                  lk_reducer_options options, bool refuses_nonfinite, lk_reducer **out) {
  static const int64_t first_id = INT64_C(1) << 48; /* above any that Lua gives to its monitors */
  watched_model *model = NULL;
  LK_TRY(lk_heap_new((void *)&model, 1, sizeof *model + (size_t)parameters->count * sizeof *model->names));
  *model = (watched_model){.id = newest ? newest->id + 1 : first_id,
                           .group = options.group,
                           .key = next_key(options.group),
                           .count = (int)parameters->count,
                           .older = newest};
  lk_status status = LK_OK;
  for (int i = 0; i < model->count && status == LK_OK; i++)
    status = lk_heap_copy_string(names[i], &model->names[i]);
  lk_monitor_options watching = {.group = options.group,
                                 .device = lk_tensor_device(parameters->items[0]),
                                 .compares_parameters = !options.allow_unsynced_step,
                                 .refuses_nonfinite = refuses_nonfinite,
                                 .id = model->id,
                                 .explain = explain};
  if (status == LK_OK) status = lk_monitor_new(parameters, &watching, &model->monitor);
  options.monitor = model->monitor;
  if (status == LK_OK) status = lk_reducer_new(parameters, names, &options, out);
  if (status == LK_OK)
    newest = model;
  else
    free_model(model);
  return status;
}

/* At exit */

enum { HAS_POST_STEP = 1, DIRTY = 2, STEPPED = 4, DOUBTFUL = 8 };

/* A rank's last digests of one model. Its exit record is as many of these as fit, newest first. */
typedef struct summary {
  uint32_t key, was_reported;
  struct final_entry {
    uint32_t whole, post_step, flags;
  } entries[MOST_ENTRIES];
} summary;

static int parameters_per_entry(const watched_model *model) {
  return LK_CEIL_DIV(model->count, MOST_ENTRIES);
}

static lk_status summarise(const watched_model *model, summary *out) {
  LK_AUTO_FREE lk_final_slot *slots = NULL;
  bool was_reported = false;
  LK_TRY(LK_NEW(slots, lk_monitor_slot_count(model->monitor)));
  LK_TRY(lk_monitor_final_digests(model->monitor, slots, &was_reported));
  out->key = model->key;
  out->was_reported = was_reported;
  for (int i = 0; i < model->count; i++) {
    const lk_final_slot *slot = &slots[FIRST_PARAMETER_SLOT + i];
    struct final_entry *entry = &out->entries[i / parameters_per_entry(model)];
    if (!slot->is_present) continue;
    entry->whole = entry->whole * 31 + slot->whole;
    entry->post_step = entry->post_step * 31 + (slot->has_post_step ? slot->post_step : 0);
    entry->flags |= (slot->has_post_step ? HAS_POST_STEP : 0) | (slot->is_dirty ? DIRTY : 0) |
                    (slot->was_ever_stepped ? STEPPED : 0) | (slot->is_doubtful ? DOUBTFUL : 0);
  }
  return LK_OK;
}

/* `*out` is NULL if that rank has yet to finish, or had no room for this model. */
static lk_status find_summary(int rank, uint32_t key, const summary **out) {
  const char *bytes = NULL;
  size_t length = 0;
  LK_TRY(lk_exit_record_of(rank, &bytes, &length));
  *out = NULL;
  for (size_t i = 0; i < length / sizeof(summary); i++) {
    if (((const summary *)bytes)[i].key == key) *out = (const summary *)bytes + i;
  }
  return LK_OK;
}

/* A parameter that a rank has written since its last step may differ, as for evaluation, provided that the
 * step itself left it equal. */
static bool is_fault(const summary *const *summaries, int size, int place) {
  uint32_t flags = 0;
  bool differs = false, post_step_differs = false;
  const struct final_entry *stepped = NULL;
  for (int member = 0; member < size; member++) {
    const struct final_entry *entry = &summaries[member]->entries[place];
    flags |= entry->flags;
    differs |= entry->whole != summaries[0]->entries[place].whole;
    if (!(entry->flags & HAS_POST_STEP)) continue;
    post_step_differs |= stepped && stepped->post_step != entry->post_step;
    stepped = entry;
  }
  return differs && (!(flags & DIRTY) || post_step_differs || (flags & (DOUBTFUL | STEPPED)) == DOUBTFUL);
}

static lk_status compare(const watched_model *model) {
  const summary *summaries[LK_MAX_RANKS];
  int size = lk_group_size(model->group), width = parameters_per_entry(model);
  for (int member = 0; member < size; member++) {
    LK_TRY(find_summary(lk_group_member(model->group, member), model->key, &summaries[member]));
    if (!summaries[member] || summaries[member]->was_reported) return LK_OK;
  }
  for (int first = 0; first < model->count; first += width) {
    if (!is_fault(summaries, size, first / width)) continue;
    uint32_t digests[LK_MAX_RANKS] = {0};
    char parties[1024];
    lk_text text = lk_text_over(parties, sizeof parties);
    for (int member = 0; member < size; member++)
      digests[member] = summaries[member]->entries[first / width].whole;
    add_parties(&text, model->group, digests);
    return LK_FAIL(LK_ERROR_AUTOGRAD, "at exit, parameter %s%s differs between %s. %s", model->names[first],
                   width > 1 ? ", or one soon after it," : "", parties, advice);
  }
  return LK_OK;
}

lk_status lk_replicas_compare_at_exit(void) {
  enum { MOST_SUMMARIES = LK_EXIT_RECORD_BYTES / sizeof(summary) };
  static bool has_compared;
  if (has_compared) return LK_OK;
  has_compared = true;
  const watched_model *models[MOST_SUMMARIES];
  LK_AUTO_FREE summary *summaries = NULL;
  size_t count = 0;
  LK_TRY(LK_NEW(summaries, MOST_SUMMARIES));
  for (const watched_model *model = newest; model && count < MOST_SUMMARIES; model = model->older) {
    if (lk_group_size(model->group) == 1) continue;
    LK_TRY(summarise(model, &summaries[count]));
    models[count++] = model;
  }
  if (count > 0) LK_TRY(lk_exit_record_publish((const char *)summaries, count * sizeof *summaries));
  for (size_t i = 0; i < count; i++) LK_TRY(compare(models[i]));
  return LK_OK;
}
