#include "api/replicas.h"

#include "autograd/autograd.h"
#include "world/world.h"

enum { DEFAULT_BUCKET_BYTES = 25 << 20 };

static lk_status import_options(const lk_api_reducer_options *given, lk_reducer_options *out) {
  LK_REQUIRE(!given->check_finite || !given->allow_nonfinite_step,
             "check_finite and allow_nonfinite_step contradict each other");
  *out =
      (lk_reducer_options){.group = given->group,
                           .bucket_bytes = given->bucket_bytes ? given->bucket_bytes : DEFAULT_BUCKET_BYTES,
                           .allow_unsynced_step = given->allow_unsynced_step,
                           .find_unused_parameters = given->find_unused_parameters,
                           .static_graph = given->static_graph,
                           .check_finite = given->check_finite,
                           .averages_ranks = given->averages_ranks};
  if (!out->group) LK_TRY(lk_group_world(&out->group));
  LK_REQUIRE(lk_group_index(out->group) >= 0, "rank %d is not in the reducer's group", lk_job_rank());
  return LK_OK;
}

lk_api_status lk_api_reducer_new(const lk_api_tensor_list *parameters, const char *const *names,
                                 const lk_api_reducer_options *options, lk_api_reducer **out) {
  static const lk_api_reducer_options defaults;
  LK_ENTER();
  LK_REQUIRE_GIVEN(names);
  LK_REQUIRE_GIVEN(out);
  if (!options) options = &defaults;
  lk_tensor_list list;
  lk_reducer_options own;
  LK_TRY(lk_import_parameters(parameters, &list));
  for (int64_t i = 0; i < list.count; i++) {
    LK_REQUIRE(names[i], "the name of parameter %lld is NULL", lk_ordinal(i));
    LK_REQUIRE(lk_tensor_is_leaf(list.items[i]) && lk_tensor_requires_grad(list.items[i]),
               "parameter %s is not a leaf that requires a gradient", names[i]);
  }
  LK_TRY(import_options(options, &own));
  lk_api_reducer *reducer = NULL;
  LK_TRY(LK_NEW(reducer, 1));
  lk_status status =
      lk_replicas_new_reducer(&list, names, own, !options->allow_nonfinite_step, &reducer->inner);
  if (status == LK_OK)
    *out = reducer;
  else
    free(reducer);
  return status;
}

static void destroy(void *reducer) {
  lk_reducer_release(((lk_api_reducer *)reducer)->inner);
  free(reducer);
}

void lk_api_reducer_release(lk_api_reducer *reducer) { lk_gate_release(destroy, reducer); }

lk_api_status lk_api_reducer_tag(lk_api_reducer *reducer, lk_tensor *output, lk_tensor **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(reducer);
  LK_REQUIRE_GIVEN(output);
  LK_REQUIRE_GIVEN(out);
  return lk_reducer_tag(reducer->inner, output, out);
}

lk_api_status lk_api_reducer_sync(lk_api_reducer *reducer) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(reducer);
  return lk_reducer_sync(reducer->inner);
}

lk_api_reducer_stats lk_api_reducer_get_stats(const lk_api_reducer *reducer) {
  LK_ENTER_OR((lk_api_reducer_stats){0});
  lk_reducer_stats own = reducer ? lk_reducer_get_stats(reducer->inner) : (lk_reducer_stats){0};
  return (lk_api_reducer_stats){own.reductions, own.rebuilds, own.backwards, own.backward_seconds,
                                own.wait_seconds};
}
