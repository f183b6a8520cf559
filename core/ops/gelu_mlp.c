/* On a GPU, the two products of a GELU perceptron take the activation and its gradient into their epilogues.
 * The first layer gets an ordinary node, and GELU shares a node with the second. */
#include "ops/arithmetic.h"
#include "ops/differentiable.h"
#include "ops/epilogue.h"
#include "ops/matmul.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <string.h>

typedef struct layer {
  lk_tensor *weight, *bias;
} layer;

enum { BEFORE, WEIGHT, AFTER }; /* saved: the input of GELU, the second weight, and the result of GELU */

static lk_status gelu_linear_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  if (lk_node_wants(node, BEFORE))
    LK_TRY(lk_multiply_by_gelu_slope(grad[0], node->saved[WEIGHT], node->saved[BEFORE], &into[BEFORE]));
  return lk_weight_gradients(node, (lk_factor){grad[0], true}, (lk_factor){node->saved[AFTER], false}, into);
}

static lk_status gelu_linear_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *before = NULL;
  LK_AUTO lk_tensor *after = NULL;
  LK_AUTO lk_tensor *weight = NULL;
  LK_AUTO lk_tensor *grad_after = NULL;
  LK_TRY(lk_node_input(node, BEFORE, node->saved[BEFORE], &before));
  LK_TRY(lk_node_input(node, WEIGHT, node->saved[WEIGHT], &weight));
  if (lk_node_wants(node, WEIGHT)) LK_TRY(lk_gelu(before, true, &after));
  LK_TRY(lk_product_gradients(node, after, (lk_factor){weight, true}, grad[0], into));
  if (!into[BEFORE]) return LK_OK;
  lk_tensor_move(&into[BEFORE], &grad_after);
  lk_operand operands[LK_OPERAND_COUNT] = {[LK_OPERAND_A] = {before}, [LK_OPERAND_G] = {grad_after}};
  return lk_formula_gradient(lk_formula_gelu_tanh, 0, operands, &into[BEFORE]);
}

static lk_status record(lk_tensor *before, lk_tensor *after, layer second, lk_tensor *result) {
  static const lk_node_type type = {"gelu_mlp", .backward = gelu_linear_backward,
                                    .differentiable_backward = gelu_linear_differentiable};
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, (lk_tensor *[]){before, second.weight, second.bias}, 3, result, &node));
  if (!node) return LK_OK;
  lk_widen_weight_gradients(node, after, second.weight);
  if (node->inputs[WEIGHT].node) LK_TRY(lk_node_save(node, AFTER, after));
  if (node->inputs[BEFORE].node) LK_TRY(lk_node_save(node, WEIGHT, second.weight));
  return lk_node_save(node, BEFORE, before);
}

static lk_status fused(lk_tensor *x, layer first, layer second, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *before = NULL;
  LK_AUTO lk_tensor *after = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_reshape(
      x, &(lk_shape){2, {lk_shape_product(&shape, 0, shape.ndim - 1), shape.size[shape.ndim - 1]}}, &rows));
  LK_TRY(lk_multiply_then_gelu(rows, first.weight, first.bias, &before, &after));
  LK_TRY(lk_record_product(rows, (lk_factor){first.weight, true}, first.bias, before));
  LK_TRY(lk_check_linear(after, second.weight, second.bias));
  LK_TRY(lk_multiply((lk_factor){after, false}, (lk_factor){second.weight, true}, second.bias, &y));
  LK_TRY(record(before, after, second, y));
  shape.size[shape.ndim - 1] = lk_tensor_size(y, 1);
  return lk_reshape(y, &shape, out);
}

LK_FUNCTIONAL_OP(
    gelu_mlp,
    "tensor x, tensor weight1, tensor? bias1, tensor weight2, tensor? bias2, *, "
    "string approximate = none -> tensor",
    "A linear layer, GELU and another linear layer. With approximate = \"tanh\", in bfloat16, a GPU "
    "computes GELU inside the products.") {
  lk_tensor *x = in[0].tensor;
  layer first = {in[1].tensor, in[2].tensor}, second = {in[3].tensor, in[4].tensor};
  bool with_tanh = strcmp(in[5].string, "tanh") == 0;
  LK_REQUIRE(with_tanh || strcmp(in[5].string, "none") == 0,
             "approximate must be \"none\" or \"tanh\", got \"%s\"", in[5].string);
  LK_TRY(lk_check_linear(x, first.weight, first.bias));
  LK_REQUIRE(lk_tensor_ndim(second.weight) == 2 &&
                 lk_tensor_size(second.weight, 1) == lk_tensor_size(first.weight, 0),
             "weight1 has shape %s, so weight2 must have shape [out_features, %lld], got %s",
             LK_SHAPE_TEXT(&first.weight->layout.shape), (long long)lk_tensor_size(first.weight, 0),
             LK_SHAPE_TEXT(&second.weight->layout.shape));
  if (with_tanh && x->numel > 0 && lk_is_fusable(first.weight) && lk_is_fusable(second.weight))
    return fused(x, first, second, &out->tensor);
  LK_AUTO lk_tensor *before = NULL;
  LK_AUTO lk_tensor *after = NULL;
  LK_TRY(lk_linear(x, first.weight, first.bias, &before));
  LK_TRY(lk_gelu(before, with_tanh, &after));
  return lk_linear(after, second.weight, second.bias, &out->tensor);
}
