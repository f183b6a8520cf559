#include "ops/epilogue.h"

#include "kernels/matmul.h"
#include "ops/rounding.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

static lk_kernel fused_kernel = {.name = "fused_matmul"}, gelu_kernel = {.name = "gelu_tanh"},
                 slope_kernel = {.name = "gelu_tanh.a"};

enum { WEIGHT = 1, BIAS };
enum { ALIGNED_ELEMENTS = LK_FUSED_ALIGNMENT / 2 };

static bool is_aligned(const lk_tensor *x) {
  return lk_tensor_is_contiguous(x) && (uintptr_t)lk_tensor_data(x) % LK_FUSED_ALIGNMENT == 0;
}

bool lk_is_fusable(const lk_tensor *matrix) {
  return matrix->dtype == LK_BFLOAT16 && lk_tensor_ndim(matrix) == 2 && matrix->numel > 0 &&
         lk_tensor_size(matrix, 1) % ALIGNED_ELEMENTS == 0 && is_aligned(matrix) &&
         lk_kernel_find(&fused_kernel, matrix->storage->device, LK_BFLOAT16);
}

static lk_matrix matrix_of(lk_factor x) {
  return (lk_matrix){lk_tensor_data(x.tensor), lk_tensor_size(x.tensor, 1), .transposed = x.transposed};
}

/* `c` and the arrays that are already in `call` must be aligned. */
static lk_status offer(lk_factor a, lk_factor b, lk_tensor *c, lk_fused_matmul_arguments call,
                       bool *accepted) {
  lk_matmul_arguments *p = &call.product;
  *accepted = false;
  if (!lk_is_fusable(a.tensor) || !lk_is_fusable(b.tensor) || lk_tensor_size(c, 1) % ALIGNED_ELEMENTS != 0)
    return LK_OK;
  *p = (lk_matmul_arguments){1,
                             lk_tensor_size(c, 0),
                             lk_tensor_size(c, 1),
                             lk_tensor_size(a.tensor, a.transposed ? 0 : 1),
                             matrix_of(a),
                             matrix_of(b),
                             lk_tensor_data(c),
                             p->bias,
                             p->accumulate};
  call.is_wide = c->dtype == LK_FLOAT32;
  call.accepted = accepted;
  return lk_kernel_run(&fused_kernel, c->storage->device, LK_BFLOAT16, &call);
}

/* GELU */

lk_status lk_multiply_then_gelu(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **before,
                                lk_tensor **after) {
  lk_factor a = {x, false}, b = {weight, true};
  lk_shape shape = {2, {lk_tensor_size(x, 0), lk_tensor_size(weight, 0)}};
  LK_TRY(lk_tensor_new(&shape, x->dtype, x->storage->device, before));
  LK_TRY(lk_tensor_new_like(*before, after));
  lk_fused_matmul_arguments call = {.product.bias = bias ? lk_tensor_data(bias) : NULL,
                                    .epilogue = LK_EPILOGUE_GELU,
                                    .side = lk_tensor_data(*before)};
  bool accepted = false;
  if (!bias || is_aligned(bias)) LK_TRY(offer(a, b, *after, call, &accepted));
  if (accepted) return LK_OK;
  lk_tensor_clear(before);
  LK_TRY(lk_multiply(a, b, bias, before));
  return lk_loop_run(&gelu_kernel, x->dtype, *after, &LK_TENSOR(*before), 1);
}

lk_status lk_multiply_by_gelu_slope(lk_tensor *grad, lk_tensor *weight, lk_tensor *before, lk_tensor **out) {
  lk_factor a = {grad, false}, b = {weight, false};
  lk_fused_matmul_arguments call = {.epilogue = LK_EPILOGUE_GELU_SLOPE, .side = lk_tensor_data(before)};
  bool accepted = false;
  LK_TRY(lk_tensor_new_like(before, out));
  LK_TRY(offer(a, b, *out, call, &accepted));
  if (accepted) return LK_OK;
  lk_tensor_clear(out);
  LK_TRY(lk_multiply(a, b, NULL, out));
  return lk_loop_run(&slope_kernel, grad->dtype, *out, (lk_operand[]){LK_TENSOR(*out), LK_TENSOR(before)}, 2);
}

/* The gradients of a weight and a bias */

void lk_widen_weight_gradients(lk_node *node, const lk_tensor *x, const lk_tensor *weight) {
  if (!lk_is_fusable(x) || !lk_is_fusable(weight) || lk_tensor_size(weight, 0) % ALIGNED_ELEMENTS != 0)
    return;
  lk_bypass_rounding(&node->inputs[WEIGHT]);
  lk_bypass_rounding(&node->inputs[BIAS]);
}

static lk_dtype dtype_of_input(const lk_node *node, int input) {
  return node->inputs[input].node->outputs[node->inputs[input].output].dtype;
}

/* A gradient has a home, where it will stay. The kernel writes it there if it can, and otherwise to a copy.
 */
typedef struct destination {
  lk_tensor *home, *written;
  bool accumulate;
} destination;

static void clear_destination(destination *to) { lk_tensor_clear(&to->written); }

static lk_status open_destination(lk_node *node, int input, lk_device *device, lk_tensor **into,
                                  destination *to) {
  LK_TRY(lk_node_gradient_buffer(node, input, dtype_of_input(node, input), device, &into[input],
                                 &to->accumulate));
  to->home = into[input];
  bool is_direct = is_aligned(to->home) && !(to->accumulate && input == BIAS); /* The sums only overwrite. */
  return is_direct ? lk_tensor_share(to->home, &to->written) : lk_tensor_new_like(to->home, &to->written);
}

static lk_status bring_home(const destination *to) {
  if (!to->home || to->written == to->home) return LK_OK;
  return (to->accumulate ? lk_tensor_add : lk_tensor_copy)(to->home, to->written);
}

static lk_status fused_gradients(lk_node *node, lk_factor a, lk_factor b, bool with_bias, lk_tensor **into) {
  __attribute__((cleanup(clear_destination))) destination weight = {0}, bias = {0};
  lk_device *device = a.tensor->storage->device;
  LK_TRY(open_destination(node, WEIGHT, device, into, &weight));
  lk_fused_matmul_arguments call = {.product.accumulate = weight.accumulate && weight.written == weight.home};
  bool accepted = false;
  if (with_bias) {
    LK_TRY(open_destination(node, BIAS, device, into, &bias));
    lk_fused_matmul_arguments summing = {call.product, lk_tensor_data(bias.written),
                                         .epilogue = LK_EPILOGUE_ROW_SUMS};
    LK_TRY(offer(a, b, weight.written, summing, &accepted));
    if (!accepted) {
      lk_tensor_clear(&bias.written);
      LK_TRY(lk_tensor_sum_to(a.tensor, &bias.home->layout.shape, &bias.written));
    }
  }
  if (!accepted && weight.home->dtype == LK_FLOAT32) LK_TRY(offer(a, b, weight.written, call, &accepted));
  if (!accepted) {
    lk_tensor_clear(&weight.written);
    LK_TRY(lk_multiply(a, b, NULL, &weight.written));
  }
  LK_TRY(bring_home(&bias));
  return bring_home(&weight);
}

lk_status lk_weight_gradients(lk_node *node, lk_factor a, lk_factor b, lk_tensor **into) {
  bool wants_bias = lk_node_wants(node, BIAS), with_bias = false, fuses = false;
  if (lk_node_wants(node, WEIGHT) && lk_is_fusable(a.tensor) && lk_is_fusable(b.tensor)) {
    lk_dtype dtype = dtype_of_input(node, WEIGHT);
    with_bias =
        wants_bias && dtype_of_input(node, BIAS) == dtype && (dtype == LK_BFLOAT16 || dtype == LK_FLOAT32);
    fuses = with_bias || dtype == LK_FLOAT32;
  }
  LK_TRY(fuses ? fused_gradients(node, a, b, with_bias, into)
               : lk_multiply_for_input(node, WEIGHT, a, b, into));
  return wants_bias && !with_bias ? lk_tensor_share(a.tensor, &into[BIAS]) : LK_OK;
}
