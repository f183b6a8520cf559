/* The comparison of replicas, for programs that use lockstep.h. The monitor (ddp/monitor.h) does the
 * comparing. This gives it to each reducer, names what it finds, and compares the last digests at exit. */
#pragma once

#include "api/api.h"
#include "ddp/reducer.h"

struct lk_api_reducer {
  lk_reducer *inner;
};

/* The settings of a step. Each has the hint slot of its number, so that a report can name one that differs.
 */
#define LK_STEP_SETTINGS(X) \
  X(algorithm)              \
  X(lr) X(weight_decay) X(momentum) X(dampening) X(nesterov) X(beta1) X(beta2) X(eps) X(decoupled)
#define LK_SETTING_ENUMERATOR(name) lk_setting_##name,
enum { LK_STEP_SETTINGS(LK_SETTING_ENUMERATOR) LK_SETTING_COUNT };

/* Makes a reducer with a monitor. The names are copied. */
lk_status lk_replicas_new_reducer(const lk_tensor_list *parameters, const char *const *names,
                                  lk_reducer_options options, bool refuses_nonfinite, lk_reducer **out);
/* Call it after lk_job_finish. It is no collective: whichever rank comes last compares. */
lk_status lk_replicas_compare_at_exit(void);
