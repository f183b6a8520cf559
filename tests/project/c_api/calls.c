/* Uses lockstep.h in one process. Each check that fails prints a line, and the argument names the part to
 * run. */
#include <lockstep.h>

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define CHECK(condition) ((condition) ? 0 : printf("line %d: %s\n", __LINE__, #condition))
#define OK(call) ((call) == LK_OK ? 0 : printf("line %d: %s\n", __LINE__, lk_error_message()))
#define REFUSED(call, text)                            \
  ((call) != LK_OK && strstr(lk_error_message(), text) \
       ? 0                                             \
       : printf("line %d: %s\n", __LINE__, lk_error_message()))
#define SHAPE(...) LK_INTEGERS(((int64_t[]){__VA_ARGS__}), sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

static bool holds(lk_tensor *tensor, const float *expected, int64_t count) {
  float found[16];
  return lk_tensor_numel(tensor) == count && lk_tensor_dtype(tensor) == LK_FLOAT32 &&
         lk_tensor_read(tensor, found) == LK_OK &&
         memcmp(found, expected, (size_t)count * sizeof *found) == 0;
}
#define HOLDS(tensor, ...) \
  CHECK(holds(tensor, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float)))

static lk_tensor *matrix(void) {
  lk_tensor *x = NULL;
  OK(lk_tensor_new(&(lk_shape){2, {2, 3}}, LK_FLOAT32, lk_device_cpu(), &x));
  OK(lk_tensor_write(x, (float[]){1, 2, 3, 4, 5, 6}));
  return x;
}

static const lk_op *op(const char *name) {
  const lk_op *found = NULL;
  OK(lk_op_find(name, &found));
  return found;
}

static void ops(void) {
  LK_AUTO lk_tensor *x = matrix(), *y = NULL;
  lk_results results = {0};
  OK(LK_APPLY(sum, &y, LK_TENSOR(x), LK_INTEGER(0), LK_NAMED("keepdim", LK_FLAG(true))));
  HOLDS(y, 5, 7, 9);
  CHECK(lk_tensor_shape(y)->ndim == 2);
  OK(lk_op_call(op("max"), (lk_value[]){LK_TENSOR(x), LK_INTEGER(-1)}, 2, &results));
  CHECK(results.tensors.count == 2);
  HOLDS(results.tensors.items[0], 3, 6);
  OK(lk_op_call(op("split"), (lk_value[]){LK_TENSOR(x), LK_INTEGER(1)}, 2, &results));
  HOLDS(results.tensors.items[1], 4, 5, 6);
  OK(LK_APPLY(cat, &y, LK_TENSORS(results.tensors.items, 2)));
  OK(lk_op_call(op("equal"), (lk_value[]){LK_TENSOR(x), LK_TENSOR(y)}, 2, &results));
  CHECK(results.truth && results.tensors.count == 0);
  OK(lk_op_call(op("unique"), (lk_value[]){LK_TENSOR(x), LK_FLAG(true), LK_FLAG(true), LK_FLAG(true)}, 4,
                &results));
  CHECK(results.tensors.count == 3);
  OK(LK_APPLY(max, &y, LK_TENSOR(x), LK_TENSOR(x)));
  HOLDS(y, 1, 2, 3, 4, 5, 6);
  {
    LK_AUTO lk_tensor *generator = NULL;
    int64_t stream[] = {7, 0};
    OK(lk_tensor_new(&(lk_shape){1, {2}}, LK_INT64, lk_device_cpu(), &generator));
    OK(lk_tensor_write(generator, stream));
    OK(LK_APPLY(rand, &y, LK_INTEGER(6), LK_NAMED("generator", LK_TENSOR(generator))));
    OK(lk_tensor_read(generator, stream));
    CHECK(stream[0] == 7 && stream[1] == 3);
    REFUSED(LK_APPLY(rand, &y, LK_INTEGER(6), LK_NAMED("generator", LK_TENSOR(x))), "a seed and a position");
  }
  {
    LK_AUTOCAST();
    OK(lk_linear(x, x, NULL, &y));
    CHECK(lk_tensor_dtype(y) == LK_BFLOAT16);
  }
  OK(lk_linear(x, x, NULL, &y));
  HOLDS(y, 14, 32, 32, 77);

  REFUSED(LK_APPLY(sum, &y, LK_REAL(1)), "sum: x must be a tensor, got a real number");
  REFUSED(LK_APPLY(sum, &y, LK_TENSOR(NULL)), "argument x (tensor) is missing");
  REFUSED(LK_APPLY(sum, &y, LK_TENSOR(x), LK_NAMED("axis", LK_INTEGER(0))), "no parameter named \"axis\"");
  REFUSED(LK_APPLY(sum, &y, LK_TENSOR(x), LK_NAMED("x", LK_TENSOR(x))), "x is given twice");
  REFUSED(LK_APPLY(relu, &y, LK_TENSOR(x), LK_TENSOR(x), LK_TENSOR(x)), "by position");
  REFUSED(LK_APPLY(summ, &y, LK_TENSOR(x)), "no op named \"summ\"");
  REFUSED(LK_APPLY(max, &y, LK_TENSOR(x), LK_INTEGER(0)), "call it with lk_op_call");
  REFUSED(lk_tensor_new(&(lk_shape){13}, LK_FLOAT32, lk_device_cpu(), &y), "from 0 to 12 dimensions");
  REFUSED(lk_tensor_new(&(lk_shape){0}, 99, lk_device_cpu(), &y), "99 is not a dtype");
  HOLDS(y, 14, 32, 32, 77);

  lk_scope outer, inner;
  OK(lk_tensor_set_requires_grad(x, true));
  OK(lk_scope_open_grad(&outer, false));
  REFUSED(lk_scope_open_grad(&outer, false), "already open");
  OK(lk_scope_open_autocast(&inner, false));
  REFUSED(lk_scope_close(&outer), "innermost");
  OK(LK_APPLY(relu, &y, LK_TENSOR(x)));
  CHECK(!lk_tensor_requires_grad(y));
  OK(lk_scope_close(&inner));
  OK(lk_scope_close(&outer));

  lk_archive *archive = NULL;
  OK(lk_archive_save("x.safetensors", &(lk_tensor_list){&x, 1}, (const char *[]){"x"}));
  OK(lk_archive_load("x.safetensors", lk_device_cpu(), &archive));
  CHECK(lk_archive_count(archive) == 1 && !lk_archive_name(archive, 1));
  OK(lk_archive_get(archive, lk_archive_name(archive, 0), &y));
  lk_archive_free(archive);
  HOLDS(y, 1, 2, 3, 4, 5, 6);
}

static void optimizers(void) {
  LK_AUTO lk_tensor *x = matrix(), *grad = matrix();
  lk_optimizer *optimizer = NULL;
  lk_optimizer_state state;
  OK(lk_tensor_set_requires_grad(x, true));
  REFUSED(lk_optimizer_new(&(lk_tensor_list){(lk_tensor *[]){x, x}, 2}, &optimizer), "the same tensor");
  OK(lk_optimizer_new(&(lk_tensor_list){&x, 1}, &optimizer));
  OK(lk_tensor_set_grad(x, grad));
  REFUSED(lk_optimizer_step_sgd(optimizer, &(lk_sgd_settings){.lr = NAN}), "lr must be a finite number");
  REFUSED(lk_optimizer_step_adam(optimizer, &(lk_adam_settings){.lr = 1}), "the usual values");
  OK(lk_optimizer_step_adam(optimizer, &(lk_adam_settings){.lr = 1, .beta1 = 0.5, .beta2 = 0.75}));
  HOLDS(x, 0, 1, 2, 3, 4, 5);
  OK(lk_optimizer_get_state(optimizer, 0, &state));
  HOLDS(state.moment[0], 0.5F, 1, 1.5F, 2, 2.5F, 3);
  OK(lk_optimizer_set_state(optimizer, 0, &state));
  REFUSED(lk_optimizer_get_state(optimizer, 1, &state), "no parameter 2");
  lk_optimizer_free(optimizer);
}

static int releases;
static pthread_t releaser;

static void count_release(void *context) {
  releases += context == &releases;
  releaser = pthread_self();
}

static void memory(void) {
  float data[6] = {1, 2, 3, 4, 5, 6};
  lk_memory outside = {data, sizeof data, lk_device_cpu(), count_release, &releases};
  LK_AUTO lk_tensor *x = NULL, *view = NULL, *w = matrix(), *y = NULL;
  lk_shape shape = {2, {3, 2}};
  REFUSED(lk_tensor_wrap(&outside, &shape, NULL, LK_INT64, &x), "");
  REFUSED(lk_tensor_wrap(&outside, &shape, (int64_t[]){3, 1}, LK_FLOAT32, &x), "does not fit");
  REFUSED(lk_tensor_wrap(&outside, &shape, (int64_t[]){INT64_MAX, 1}, LK_FLOAT32, &x), "does not fit");
  REFUSED(lk_tensor_wrap(&outside, &shape, (int64_t[]){-1, 1}, LK_FLOAT32, &x), "negative");
  REFUSED(lk_tensor_wrap(&(lk_memory){(char *)data + 1, 8, lk_device_cpu()}, &(lk_shape){0}, NULL, LK_FLOAT32,
                         &x),
          "aligned");
  OK(lk_tensor_wrap(&outside, &shape, (int64_t[]){1, 3}, LK_FLOAT32, &x));
  HOLDS(x, 1, 4, 2, 5, 3, 6);
  OK(LK_APPLY(select, &view, LK_TENSOR(x), LK_INTEGER(1), LK_INTEGER(1)));
  OK(LK_APPLY(mul_, &view, LK_TENSOR(view), LK_INTEGER(10)));
  const void *address = NULL;
  OK(lk_tensor_data(view, &address));
  CHECK(address == data + 3 && data[3] == 40 && data[0] == 1);

  void *writable = NULL;
  OK(lk_tensor_set_requires_grad(w, true));
  OK(LK_APPLY(matmul, &y, LK_TENSOR(w), LK_TENSOR(x)));
  OK(LK_APPLY(sum, &y, LK_TENSOR(y)));
  OK(lk_tensor_mutable_data(x, &writable));
  REFUSED(lk_backward(y, NULL, false), "place");
  lk_tensor_clear(&y);
  lk_tensor_clear(&x);
  CHECK(releases == 0);
  lk_tensor_clear(&view);
  CHECK(releases == 1);
}

enum { SHARED = 20000 };

static void *release_all(void *tensors) {
  for (int i = 0; i < SHARED; i++) lk_tensor_release(((lk_tensor **)tensors)[i]);
  return NULL;
}

/* The views share one storage, whose count two threads would otherwise change at once. */
static void threads(void) {
  static lk_tensor *views[SHARED];
  float data = 1;
  LK_AUTO lk_tensor *x = NULL, *y = NULL;
  OK(lk_tensor_wrap(&(lk_memory){&data, sizeof data, lk_device_cpu(), count_release, &releases},
                    &(lk_shape){0}, NULL, LK_FLOAT32, &x));
  for (int i = 0; i < SHARED; i++) OK(LK_APPLY(detach, &views[i], LK_TENSOR(x)));
  lk_tensor *last = lk_tensor_retain(x);
  pthread_t thread;
  pthread_create(&thread, NULL, release_all, views);
  for (int i = 0; i < SHARED; i++) OK(LK_APPLY(detach, &y, LK_TENSOR(x)));
  pthread_join(thread, NULL);
  lk_tensor_clear(&x);
  lk_tensor_clear(&y);
  memset(views, 0, sizeof views);
  views[0] = last;
  pthread_create(&thread, NULL, release_all, views);
  pthread_join(thread, NULL);
  CHECK(releases == 0);
  OK(lk_init());
  CHECK(releases == 1 && pthread_equal(releaser, pthread_self()));
}

static lk_status twice(const lk_call *call, lk_tensor **out) {
  return LK_APPLY(mul, out, call->in[0], LK_REAL(2));
}

static lk_status same(const lk_call *call, lk_tensor **out) {
  *out = lk_tensor_retain(call->in[0].as.tensor);
  return LK_OK;
}

static lk_status fresh(const lk_call *call, lk_tensor **out) { return LK_APPLY(ones_like, out, call->in[0]); }

static lk_status nothing(const lk_call *call, lk_tensor **out) { return call && out ? LK_OK : LK_ERROR_IO; }

static lk_status scale_backward(const lk_call *call, lk_tensor **grads) {
  LK_REQUIRE(strcmp(call->in[2].as.string, "kept") == 0 && call->result, "an argument was lost");
  return LK_APPLY(mul, grads, LK_TENSOR(call->grad), LK_INTEGER(call->in[1].as.integers[0]));
}

static lk_status define(const char *name, const char *signature,
                        lk_status (*forward)(const lk_call *, lk_tensor **),
                        lk_status (*backward)(const lk_call *, lk_tensor **)) {
  return lk_op_define(&(lk_op_definition){name, signature, NULL, forward, backward, true});
}

static void definitions(void) {
  const char *unary = "tensor x -> tensor";
  REFUSED(define("sum", unary, twice, NULL), "already an op");
  REFUSED(define("Big", unary, twice, NULL), "lower-case");
  REFUSED(define("a", "tensor x", twice, NULL), "no result");
  REFUSED(define("a", "matrix x -> tensor", twice, NULL), "unknown parameter type");
  REFUSED(define("a", "tensor x -> bool", twice, NULL), "its result must be");
  REFUSED(define("a", "tensors x -> tensor", twice, twice), "no list");
  OK(define("twice", unary, twice, NULL));
  OK(define("opaque", unary, fresh, NULL));
  OK(define("silent", unary, nothing, NULL));
  OK(define("forgetful", unary, same, nothing));
  OK(define("scale_grad", "tensor x, sizes by, string note -> tensor", same, scale_backward));

  LK_AUTO lk_tensor *x = matrix(), *y = NULL;
  char note[] = "kept";
  int64_t by = 3;
  OK(lk_tensor_set_requires_grad(x, true));
  OK(LK_APPLY(scale_grad, &y, LK_TENSOR(x), LK_INTEGERS(&by, 1), LK_STRING(note)));
  note[0] = 0;
  by = 0;
  OK(LK_APPLY(twice, &y, LK_TENSOR(y)));
  OK(LK_APPLY(sum, &y, LK_TENSOR(y)));
  OK(lk_backward(y, NULL, false));
  HOLDS(lk_tensor_grad(x), 6, 6, 6, 6, 6, 6);
  REFUSED(LK_APPLY(opaque, &y, LK_TENSOR(x)), "it has no backward");
  REFUSED(LK_APPLY(silent, &y, LK_TENSOR(x)), "did not give the results");
  OK(LK_APPLY(forgetful, &y, LK_TENSOR(x)));
  OK(LK_APPLY(sum, &y, LK_TENSOR(y)));
  REFUSED(lk_backward(y, NULL, false), "the backward of forgetful: it gave no gradient for x");
}

static unsigned draw(unsigned count) {
  static uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (unsigned)(state >> 33) % count;
}

/* Gives every op arguments of random kinds, some of them malformed. */
static void random_arguments(void) {
  LK_AUTO lk_tensor *x = matrix(), *labels = NULL, *empty = NULL;
  OK(LK_APPLY(zeros, &labels, LK_INTEGER(2), LK_NAMED("dtype", LK_DTYPE(LK_INT64))));
  OK(LK_APPLY(zeros, &empty, SHAPE(0, 3)));
  lk_tensor *list[] = {x, x, NULL};
  // clang-format off
  lk_value pool[] = {
      LK_TENSOR(x), LK_TENSOR(labels), LK_TENSOR(empty), LK_INTEGER(0), LK_INTEGER(1), LK_INTEGER(-1),
      LK_INTEGER(INT64_MAX), LK_INTEGER(INT64_MIN), LK_REAL(NAN), LK_FLAG(true), SHAPE(3, 2), SHAPE(INT64_MAX, 0),
      LK_TENSOR(NULL), LK_TENSORS(list, 2), LK_TENSORS(list, 3), LK_TENSORS(list, 0), LK_TENSORS(NULL, 1),
      LK_TENSORS(list, -1), LK_INTEGERS(NULL, 0), LK_INTEGERS(NULL, 2), LK_INTEGERS(NULL, -2), LK_STRING(NULL),
      LK_STRING("same"), LK_DTYPE(-1), LK_DEVICE(NULL), {77}, {-1}, {LK_VALUE_NONE}};
  // clang-format on
  int successes = 0;
  for (int index = 0; index < lk_op_count(); index++) {
    for (int trial = 0; trial < 1500; trial++) {
      lk_value arguments[5];
      lk_results results = {0};
      unsigned count = draw(6);
      for (unsigned i = 0; i < count; i++)
        arguments[i] = pool[draw(draw(3) == 0 ? sizeof pool / sizeof *pool : i == 0 ? 3 : 12)];
      lk_status status = lk_op_call(lk_op_at(index), arguments, (int)count, &results);
      successes += status == LK_OK;
      CHECK(status == LK_OK || strstr(lk_error_message(), lk_op_name(lk_op_at(index))) == lk_error_message());
      lk_tensor_list_clear(&results.tensors);
    }
  }
  CHECK(successes > 5000);
}

static void list(void) {
  for (int i = 0; i < lk_op_count(); i++)
    printf("%s(%s)\n", lk_op_name(lk_op_at(i)), lk_op_signature(lk_op_at(i)));
}

#define PART(name) \
  if (count == 2 && strcmp(arguments[1], #name) == 0) return name(), puts("done") < 0

int main(int count, char **arguments) {
  PART(ops);
  PART(optimizers);
  PART(memory);
  PART(threads);
  PART(definitions);
  PART(random_arguments);
  PART(list);
  return 1;
}
