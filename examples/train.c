/* Fits y = 2a - 3b + 1 on several ranks, with no Lua. The program is its own launcher.
 *
 *   cc train.c -o train $(pkg-config --cflags --libs lockstep)
 *   ./train 2
 */
#include <lockstep.h>

#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 300, ROWS = 16, INPUTS = 2 };
enum { WEIGHT, BIAS, PARAMETER_COUNT };

typedef struct model {
  lk_tensor *parameters[PARAMETER_COUNT];
  lk_reducer *reducer;
  lk_optimizer *optimizer;
} model;

/* Every rank starts from the same values. */
static lk_status model_init(model *self) {
  static const char *const names[] = {[WEIGHT] = "weight", [BIAS] = "bias"};
  static const lk_shape shapes[] = {[WEIGHT] = {2, {1, INPUTS}}, [BIAS] = {1, {1}}};
  for (int i = 0; i < PARAMETER_COUNT; i++) {
    LK_TRY(lk_full(&shapes[i], lk_scalar_real(0), LK_FLOAT32, lk_device_cpu(), &self->parameters[i]));
    LK_TRY(lk_tensor_set_requires_grad(self->parameters[i], true));
  }
  lk_tensor_list parameters = {self->parameters, PARAMETER_COUNT};
  lk_reducer_options options = {.bucket_bytes = 25 << 20};
  LK_TRY(lk_group_world(&options.group));
  LK_TRY(lk_reducer_new(&parameters, names, &options, &self->reducer));
  return lk_optimizer_new(&parameters, &self->optimizer);
}

static void model_free(model *self) {
  if (self->optimizer) lk_optimizer_free(self->optimizer);
  if (self->reducer) lk_reducer_release(self->reducer);
  for (int i = 0; i < PARAMETER_COUNT; i++) lk_tensor_release(self->parameters[i]);
}

/* Until they are seeded, ranks draw different numbers. */
static lk_status draw_batch(lk_tensor **x, lk_tensor **y) {
  float inputs[ROWS][INPUTS], targets[ROWS];
  LK_TRY(lk_tensor_new(&(lk_shape){2, {ROWS, INPUTS}}, LK_FLOAT32, lk_device_cpu(), x));
  LK_TRY(lk_fill_normal(*x, 0, 1));
  LK_TRY(lk_tensor_read(*x, inputs));
  for (int row = 0; row < ROWS; row++) targets[row] = 2 * inputs[row][0] - 3 * inputs[row][1] + 1;
  LK_TRY(lk_tensor_new(&(lk_shape){2, {ROWS, 1}}, LK_FLOAT32, lk_device_cpu(), y));
  return lk_tensor_write(*y, targets);
}

static lk_status step(model *self) {
  LK_AUTO lk_tensor *x = NULL, *y = NULL, *output = NULL, *loss = NULL;
  LK_TRY(draw_batch(&x, &y));
  LK_TRY(lk_linear(x, self->parameters[WEIGHT], self->parameters[BIAS], &output));
  LK_TRY(lk_reducer_tag(self->reducer, output, &output)); /* so that backward averages over the ranks */
  LK_TRY(lk_mse_loss(output, y, LK_LOSS_MEAN, &loss));
  LK_TRY(lk_backward(loss, NULL, false));
  LK_TRY(lk_optimizer_step_sgd(self->optimizer, &(lk_sgd_settings){.lr = 0.01}));
  return lk_optimizer_zero_grad(self->optimizer);
}

static lk_status train(model *self) {
  LK_TRY(model_init(self));
  for (int i = 0; i < STEPS; i++) LK_TRY(step(self));
  float weight[INPUTS], bias;
  LK_TRY(lk_tensor_read(self->parameters[WEIGHT], weight));
  LK_TRY(lk_tensor_read(self->parameters[BIAS], &bias));
  printf("y = %.6f a %+.6f b %+.6f\n", weight[0], weight[1], bias);
  return lk_job_finish();
}

/* The launcher gathers the ranks' failures, and prints the first cause. */
static int fail(void) {
  if (!lk_job_report_failure(lk_error_message())) fprintf(stderr, "train: %s\n", lk_error_message());
  lk_job_abort();
  return 1;
}

static int launch(const char *program, int ranks) {
  lk_launch_options options = {.command = (const char *[]){program, NULL}, .ranks = ranks, .timeout = 60};
  int exit_status = 0;
  return lk_launch(&options, &exit_status) == LK_OK ? exit_status : fail();
}

int main(int count, char **arguments) {
  if (lk_init() != LK_OK) return fail();
  if (count > 1) return launch(arguments[0], (int)strtol(arguments[1], NULL, 10));
  model self = {0};
  int exit_status = train(&self) == LK_OK ? 0 : fail();
  model_free(&self);
  return exit_status;
}
