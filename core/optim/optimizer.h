/* Fused optimizers: one kernel updates every parameter of a device and dtype, and their state, in
 * one pass. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* A group of parameters with their state. Settings come with each step, so that a schedule can
 * change them. */
typedef struct lk_optimizer lk_optimizer;

typedef struct lk_sgd_settings {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
} lk_sgd_settings;

typedef struct lk_adam_settings {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled; /* AdamW: the decay shrinks the weights rather than joining the gradient */
} lk_adam_settings;

lk_status lk_optimizer_new(const lk_tensor_list *parameters, lk_optimizer **out);
void lk_optimizer_free(lk_optimizer *optimizer);

/* Whether it has a reducer, and a gradient of which a part is only this rank's. */
bool lk_parameter_is_unreduced(const lk_tensor *parameter);
/* For one whose gradient was set aside, and has been put back. */
void lk_parameter_mark_unreduced(lk_tensor *parameter);
/* Fails if it has, unless that reducer allows it. */
lk_status lk_parameter_check_reduced(const lk_tensor *parameter);
/* The same for all of them. Steps begin with it. */
lk_status lk_optimizer_check(const lk_optimizer *optimizer);
/* Whether some parameter has a gradient, and no reducer. */
bool lk_optimizer_has_loose_gradient(const lk_optimizer *optimizer);
bool lk_parameter_has_loose_gradient(const lk_tensor *parameter);
/* A parameter with no gradient is left alone. While a recording is about to be replayed, these only give its
 * next step of this optimizer their settings. */
lk_status lk_optimizer_step_sgd(lk_optimizer *optimizer, const lk_sgd_settings *settings);
lk_status lk_optimizer_step_adam(lk_optimizer *optimizer, const lk_adam_settings *settings);
lk_status lk_optimizer_zero_grad(lk_optimizer *optimizer);

/* Moments are NULL until a step needs them, and float32 for 16-bit parameters. SGD's first is
 * its momentum. */
typedef struct lk_optimizer_state {
  int64_t steps;
  lk_tensor *moment[2];
} lk_optimizer_state;

/* The moments are borrowed from the optimizer, and copied into it. */
lk_optimizer_state lk_optimizer_get_state(const lk_optimizer *optimizer, int64_t parameter);
lk_status lk_optimizer_set_state(lk_optimizer *optimizer, int64_t parameter, const lk_optimizer_state *state);

LK_END_C
