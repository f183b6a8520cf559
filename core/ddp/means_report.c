/* Writes the error for a loss whose terms cannot be weighted. */
#include "ddp/means_state.h"

#include "base/text.h"
#include "job/blame.h"
#include "tensor/copy.h"

static const lk_known_term *find_known(const lk_means *means, uint32_t key) {
  for (size_t i = 0; i < means->known_count; i++) {
    if (means->known[i].key == key) return &means->known[i];
  }
  return NULL;
}

lk_status lk_means_remember(lk_means *means, uint32_t key, const lk_call_site *site) {
  if (find_known(means, key)) return LK_OK;
  LK_TRY(LK_RESERVE(means->known, means->known_capacity, means->known_count + 1));
  means->known[means->known_count++] = (lk_known_term){key, *site};
  return LK_OK;
}

static void add_place(const lk_means *means, uint32_t key, lk_text *text) {
  const lk_known_term *known = find_known(means, key);
  if (known && known->site.text[0])
    lk_text_add(text, "at %s", known->site.text);
  else
    lk_text_add(text, "on line %u", key >> LK_KEY_LINE_SHIFT); /* Only other ranks have run it. */
}

static void describe_uneven(const lk_means *means, const lk_means_result *result, lk_text *text) {
  static const char *const causes[] = {
      [LK_MEANS_HAND_WRITTEN] = "is a mean written by hand, which divides by each rank's own count",
      [LK_MEANS_NONLINEAR] = "is a mean that reaches the loss through more than sums and constant factors",
      [LK_MEANS_REPEATED] = "is a mean whose line ran several times",
      [LK_MEANS_MISSING] = "is a mean that only some ranks computed",
      [LK_MEANS_RESCALED] = "is a mean whose factor differs between the ranks, but not by their shares"};
  lk_text_add(text, "hold different numbers of rows from the Loader at %s, and DDP cannot weigh the term ",
              means->loader.text);
  add_place(means, result->key, text);
  lk_text_add(
      text,
      ": it %s. Every rank has discarded its gradients. Use one built-in mean, such as x:mean(), or "
      "dist.global_mean(sum, count), or give the Loader drop_last = true. If the loss already allows for "
      "uneven shares, give the Loader warn_uneven = false",
      causes[result->fault]);
}

static void describe_counts(const lk_means *means, const lk_means_result *result, lk_text *text) {
  bool is_in_window = result->fault == LK_MEANS_IN_WINDOW;
  lk_text_add(text, "counted different numbers of items in the mean ");
  add_place(means, result->key, text);
  if (is_in_window)
    lk_text_add(text, " during no_sync, where the ranks cannot compare counts in time to weigh them");
  else
    lk_text_add(text, " or in an earlier one, and DDP can weigh only %d means in a loss",
                LK_BACKWARD_ENTRIES);
  lk_text_add(
      text,
      ". Every rank has discarded its gradients. Use dist.global_mean(sum, count) as the loss%s. If the "
      "loss already allows for unequal counts, give the Loader warn_uneven = false; to weigh the ranks "
      "equally, wrap the model with average = \"ranks\"",
      is_in_window ? ", where count is this rank's items in all the micro-batches of the step" : "");
}

lk_status lk_means_explain(const lk_reducer *reducer) {
  const lk_means *means = reducer->means;
  lk_means_result result = {0};
  if (means) LK_TRY(lk_tensor_read(means->result, &result));
  if (result.fault == LK_MEANS_RIGHT) return LK_OK;
  LK_TRY(lk_tensor_fill(means->result, lk_scalar_integer(0)));

  char message[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(message, sizeof message);
  const lk_group *group = reducer->options.group;
  lk_text_add(&text, "DDP: rank %d and rank %d ", lk_group_member(group, LK_MIN(result.member, result.other)),
              lk_group_member(group, LK_MAX(result.member, result.other)));
  if (result.fault == LK_MEANS_IN_WINDOW || result.fault == LK_MEANS_TOO_MANY)
    describe_counts(means, &result, &text);
  else
    describe_uneven(means, &result, &text);
  lk_job_blame(lk_job_rank()); /* Every rank raises this error, so the launcher reports it once. */
  return LK_FAIL(LK_ERROR_AUTOGRAD, "%s", message);
}
