/* Optimizers. Each has a stepper (ddp/monitor.h), through which its steps take part in comparing the
 * replicas. */
#include "api/replicas.h"

#include "base/hash.h"
#include "optim/optimizer.h"

#include <math.h>

struct lk_api_optimizer {
  lk_optimizer *inner;
  lk_stepper *stepper;
};

static void destroy(void *object) {
  lk_api_optimizer *optimizer = object;
  if (optimizer->inner) lk_optimizer_free(optimizer->inner);
  lk_stepper_release(optimizer->stepper);
  free(optimizer);
}

lk_api_status lk_api_optimizer_new(const lk_api_tensor_list *parameters, lk_api_optimizer **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(out);
  lk_tensor_list list;
  LK_AUTO_FREE int *groups = NULL;
  lk_api_optimizer *optimizer = NULL;
  LK_TRY(lk_import_parameters(parameters, &list));
  LK_TRY(LK_NEW(groups, list.count));
  LK_TRY(LK_NEW(optimizer, 1));
  lk_status status = lk_optimizer_new(&list, &optimizer->inner);
  if (status == LK_OK) status = lk_stepper_new(&list, groups, 1, false, &optimizer->stepper);
  if (status == LK_OK)
    *out = optimizer;
  else
    destroy(optimizer);
  return status;
}

void lk_api_optimizer_free(lk_api_optimizer *optimizer) { lk_gate_release(destroy, optimizer); }

/* Steps */

enum { SGD = 1, ADAM };

/* The runtime's message gives the remedies that a Lua script has. */
static lk_status check_gradients(const lk_api_optimizer *optimizer) {
  const lk_tensor_list *parameters = lk_stepper_parameters(optimizer->stepper);
  for (int64_t i = 0; i < parameters->count; i++) {
    lk_status status = lk_parameter_check_reduced(parameters->items[i]);
    if (status == LK_OK) continue;
    return LK_FAIL(status,
                   "%s. In C, pass the model's output through lk_reducer_tag, or call lk_reducer_sync",
                   lk_error_message());
  }
  return lk_optimizer_check(optimizer->inner);
}

static lk_status begin_step(lk_api_optimizer *optimizer, const double settings[LK_SETTING_COUNT]) {
#define NAME(name) #name,
  static const char *const names[] = {LK_STEP_SETTINGS(NAME)};
  for (int i = 0; i < LK_SETTING_COUNT; i++) {
    LK_REQUIRE(isfinite(settings[i]) && settings[i] >= 0,
               "%s must be a finite number that is not negative, got %g", names[i], settings[i]);
    double value = settings[i] == 0 ? 0 : settings[i]; /* so that -0 and 0 have one digest */
    lk_stepper_set(optimizer->stepper, 0, i,
                   (uint32_t)(lk_hash_add(LK_HASH_START, &value, sizeof value) >> 32));
  }
  lk_accept_hand_averaged(lk_stepper_parameters(optimizer->stepper));
  LK_TRY(check_gradients(optimizer));
  return lk_stepper_begin(optimizer->stepper);
}

lk_api_status lk_api_optimizer_step_sgd(lk_api_optimizer *optimizer, const lk_api_sgd_settings *settings) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(optimizer);
  LK_REQUIRE_GIVEN(settings);
  lk_sgd_settings own = {settings->lr, settings->momentum, settings->dampening, settings->weight_decay,
                         settings->nesterov};
  LK_REQUIRE(!own.nesterov || (own.momentum > 0 && own.dampening == 0),
             "nesterov needs a momentum, and no dampening");
  LK_TRY(begin_step(optimizer, (double[LK_SETTING_COUNT]){[lk_setting_algorithm] = SGD,
                                                          [lk_setting_lr] = own.lr,
                                                          [lk_setting_weight_decay] = own.weight_decay,
                                                          [lk_setting_momentum] = own.momentum,
                                                          [lk_setting_dampening] = own.dampening,
                                                          [lk_setting_nesterov] = own.nesterov}));
  LK_TRY(lk_optimizer_step_sgd(optimizer->inner, &own));
  return lk_stepper_end(optimizer->stepper);
}

lk_api_status lk_api_optimizer_step_adam(lk_api_optimizer *optimizer, const lk_api_adam_settings *settings) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(optimizer);
  LK_REQUIRE_GIVEN(settings);
  lk_adam_settings own = {settings->lr,  settings->beta1,        settings->beta2,
                          settings->eps, settings->weight_decay, settings->decoupled};
  LK_REQUIRE(own.beta1 < 1 && own.beta2 < 1, "beta1 and beta2 must be below 1, got %g and %g", own.beta1,
             own.beta2);
  /* A struct in which only the rate is set would otherwise train, as another algorithm that divides 0 by 0.
   */
  LK_REQUIRE(own.beta1 != 0 || own.beta2 != 0 || own.eps != 0,
             "beta1, beta2 and eps are all 0; the usual values are 0.9, 0.999 and 1e-8");
  LK_TRY(begin_step(optimizer, (double[LK_SETTING_COUNT]){[lk_setting_algorithm] = ADAM,
                                                          [lk_setting_lr] = own.lr,
                                                          [lk_setting_weight_decay] = own.weight_decay,
                                                          [lk_setting_beta1] = own.beta1,
                                                          [lk_setting_beta2] = own.beta2,
                                                          [lk_setting_eps] = own.eps,
                                                          [lk_setting_decoupled] = own.decoupled}));
  LK_TRY(lk_optimizer_step_adam(optimizer->inner, &own));
  return lk_stepper_end(optimizer->stepper);
}

lk_api_status lk_api_optimizer_zero_grad(lk_api_optimizer *optimizer) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(optimizer);
  return lk_optimizer_zero_grad(optimizer->inner);
}

/* State */

static lk_status check_index(const lk_api_optimizer *optimizer, int64_t parameter) {
  int64_t count = lk_stepper_parameters(optimizer->stepper)->count;
  LK_REQUIRE(parameter >= 0 && parameter < count, "there is no parameter %lld among the optimizer's %lld",
             lk_ordinal(parameter), (long long)count);
  return LK_OK;
}

lk_api_status lk_api_optimizer_get_state(const lk_api_optimizer *optimizer, int64_t parameter,
                                         lk_api_optimizer_state *out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(optimizer);
  LK_REQUIRE_GIVEN(out);
  LK_TRY(check_index(optimizer, parameter));
  lk_optimizer_state own = lk_optimizer_get_state(optimizer->inner, parameter);
  *out = (lk_api_optimizer_state){own.steps, {own.moment[0], own.moment[1]}, own.master};
  return LK_OK;
}

lk_api_status lk_api_optimizer_set_state(lk_api_optimizer *optimizer, int64_t parameter,
                                         const lk_api_optimizer_state *state) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(optimizer);
  LK_REQUIRE_GIVEN(state);
  LK_TRY(check_index(optimizer, parameter));
  lk_optimizer_state own = {state->steps, {state->moment[0], state->moment[1]}, state->master};
  return lk_optimizer_set_state(optimizer->inner, parameter, &own);
}
