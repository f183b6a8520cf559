/* A rank that trains for four steps. Its argument names the mistake that rank 1 makes, if any. */
#include <lockstep.h>

#include <math.h>
#include <stdio.h>
#include <string.h>

static const char *mistake;
static lk_device *device;

static bool makes(const char *name) { return lk_job_rank() == 1 && strcmp(mistake, name) == 0; }

static lk_status step(lk_reducer *reducer, lk_optimizer *sgd, lk_tensor *w, int number) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(LK_APPLY(mul, &y, LK_TENSOR(w), LK_REAL(makes("nan") ? NAN : 2 * lk_job_rank() + 1)));
  if (strcmp(mistake, "untagged") != 0) LK_TRY(lk_reducer_tag(reducer, y, &y));
  LK_TRY(LK_APPLY(sum, &y, LK_TENSOR(y)));
  LK_TRY(lk_backward(y, NULL, false));
  double lr = makes("rate") || (makes("last rate") && number == 3) ? 1 : 0.5;
  LK_TRY(lk_optimizer_step_sgd(sgd, &(lk_sgd_settings){.lr = lr}));
  return lk_optimizer_zero_grad(sgd);
}

/* Each rank's rows are gathered by both, so their gradient is 2. */
static lk_status gather(lk_group *world, float *gradient) {
  LK_AUTO lk_tensor *x = NULL, *all = NULL, *other = NULL;
  lk_work *work = NULL;
  LK_TRY(lk_full(&(lk_shape){1, {1}}, lk_scalar_integer(lk_job_rank()), LK_FLOAT32, device, &x));
  LK_TRY(lk_collective_start(world, &(lk_request){LK_ALL_REDUCE, x}, &work));
  LK_REQUIRE(LK_APPLY(add, &other, LK_INTEGER(1), LK_TENSOR(x)) != LK_OK, "a tensor in flight was read");
  LK_TRY(lk_work_wait(work, NULL));
  lk_work_release(work);
  LK_TRY(lk_tensor_set_requires_grad(x, true));
  LK_TRY(lk_collective(world, &(lk_request){LK_ALL_GATHER, x}, &all));
  LK_TRY(LK_APPLY(sum, &all, LK_TENSOR(all)));
  LK_TRY(lk_backward(all, NULL, false));
  return lk_tensor_read(lk_tensor_grad(x), gradient);
}

static lk_status train(void) {
  LK_AUTO lk_tensor *w = NULL, *spare = NULL;
  lk_group *world = NULL;
  lk_reducer *reducer = NULL;
  lk_optimizer *sgd = NULL;
  float value = 0, gradient = 0;
  LK_TRY(lk_job_device(&device));
  LK_TRY(lk_group_world(&world));
  LK_TRY(gather(world, &gradient));
  LK_TRY(lk_full(&(lk_shape){1, {1}}, lk_scalar_integer(lk_job_rank()), LK_FLOAT32, device, &w));
  LK_TRY(lk_tensor_set_requires_grad(w, true));
  if (strcmp(mistake, "start") != 0) LK_TRY(lk_collective(world, &(lk_request){LK_BROADCAST, w}, NULL));
  if (makes("extra call")) LK_TRY(lk_collective(world, &(lk_request){LK_ALL_REDUCE, w}, NULL));
  LK_TRY(LK_APPLY(zeros_like, &spare, LK_TENSOR(w), LK_NAMED("requires_grad", LK_FLAG(true))));
  lk_tensor_list parameters = {(lk_tensor *[]){w, spare}, strcmp(mistake, "unused") == 0 ? 2 : 1};
  LK_TRY(lk_reducer_new(&parameters, (const char *[]){"w", "spare"}, NULL, &reducer));
  LK_TRY(lk_optimizer_new(&(lk_tensor_list){&w, 1}, &sgd));
  for (int i = 0; i < 4; i++) LK_TRY(step(reducer, sgd, w, i));
  LK_TRY(lk_tensor_read(w, &value));
  printf("%g and %g on %d ranks\n", value, gradient, lk_job_size());
  /* This is no mistake: a rank may change its own copy once training is over. */
  if (makes("none")) LK_TRY(lk_tensor_write(w, &(float){7}));
  lk_optimizer_free(sgd);
  lk_reducer_release(reducer);
  return lk_job_finish();
}

int main(int count, char **arguments) {
  mistake = arguments[count - 1];
  if (train() == LK_OK) return 0;
  lk_job_report_failure(lk_error_message());
  lk_job_abort();
  return 1;
}
