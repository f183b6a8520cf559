/* Connects a capture to the layers below: it observes them, and adds the replay hooks that every step needs.
 */
#include "capture/collectives.h"
#include "capture/optimizers.h"
#include "capture/rounded.h"
#include "capture/state.h"
#include "capture/tensors.h"

static const lk_capture_observer observer = {
    .interrupt = lk_capture_end_early,
    .gradient_used = lk_capture_add_gradient,
    .rounded_used = lk_capture_add_rounded,
    .optimizer_step = lk_capture_optimizer_step,
    .optimizer_launch = lk_capture_optimizer_launch,
    .optimizer_count = lk_capture_optimizer_count,
    .communicator_closing = lk_capture_destroy_graphs_using,
};

typedef struct user_step {
  lk_status (*run)(void *data);
  void *data;
} user_step;

static lk_status watch_and_run(void *data) {
  const user_step *step = data;
  LK_TRY(lk_capture_watch_rounded());
  LK_TRY(lk_capture_watch_tensors());
  LK_TRY(lk_capture_watch_gradients());
  LK_TRY(lk_capture_watch_calls());
  return step->run(step->data);
}

lk_status lk_capture_step(lk_device *device, lk_status (*step)(void *), void *data, lk_capture **out) {
  lk_capturing.observer = &observer;
  return lk_capture_run(device, watch_and_run, &(user_step){step, data}, out);
}
