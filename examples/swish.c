/* A plug-in that adds the op swish, with its backward and its kernels for the CPU.
 *
 *   cc -shared -fPIC swish.c -o swish.so $(pkg-config --cflags --libs lockstep) -lm
 */
#include <lockstep.h>

#include <math.h>

enum { X, BETA }; /* the op's parameters */

/* The kernel's arguments. It writes the value, or the gradient of x if it is given that of the result. */
typedef struct swish_arguments {
  const void *x, *grad;
  void *out;
  int64_t count;
  double beta;
} swish_arguments;

#define SWISH_KERNEL(name, T)                                                   \
  static lk_status name(lk_device *device, const void *arguments) {             \
    (void)device;                                                               \
    const swish_arguments *given = arguments;                                   \
    const T *x = given->x, *grad = given->grad;                                 \
    T *out = given->out;                                                        \
    for (int64_t i = 0; i < given->count; i++) {                                \
      double z = given->beta * x[i], gate = 1 / (1 + exp(-z));                  \
      out[i] = (T)(grad ? grad[i] * gate * (1 + z * (1 - gate)) : x[i] * gate); \
    }                                                                           \
    return LK_OK;                                                               \
  }

SWISH_KERNEL(swish_float32, float)
SWISH_KERNEL(swish_float64, double)

static lk_status launch(const lk_call *call, lk_tensor **out) {
  LK_AUTO lk_tensor *x = NULL, *grad = NULL;
  swish_arguments arguments = {.beta = call->in[BETA].as.real};
  LK_TRY(LK_APPLY(contiguous, &x, call->in[X]));
  LK_TRY(lk_tensor_data(x, &arguments.x));
  if (call->grad) {
    LK_TRY(LK_APPLY(contiguous, &grad, LK_TENSOR(call->grad)));
    LK_TRY(lk_tensor_data(grad, &arguments.grad));
  }
  LK_TRY(LK_APPLY(empty_like, out, LK_TENSOR(x)));
  LK_TRY(lk_tensor_mutable_data(*out, &arguments.out));
  arguments.count = lk_tensor_numel(x);
  return lk_kernel_launch("swish", lk_tensor_device(x), lk_tensor_dtype(x), &arguments);
}

static lk_status forward(const lk_call *call, lk_tensor **out) { return launch(call, &out[0]); }

static lk_status backward(const lk_call *call, lk_tensor **grads) { return launch(call, &grads[X]); }

lk_status lk_plugin_init(void) {
  LK_TRY(lk_kernel_define("swish", "cpu", LK_FLOAT32, swish_float32));
  LK_TRY(lk_kernel_define("swish", "cpu", LK_FLOAT64, swish_float64));
  return lk_op_define(&(lk_op_definition){.name = "swish",
                                          .signature = "tensor x, number beta = 1 -> tensor",
                                          .help = "x times the sigmoid of beta times x.",
                                          .forward = forward,
                                          .backward = backward});
}
