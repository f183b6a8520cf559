#include "ops/elementwise.h"

#include "autograd/in_place.h"
#include "ops/copy.h"
#include "ops/differentiable.h"
#include "ops/op.h"
#include "tensor/copy.h"
#include "tensor/format.h"

#include <string.h>

enum { MAX_INPUTS = 3, RESULT_SLOT = MAX_INPUTS };

typedef enum formula_kind { FLOATING, NUMERIC, PREDICATE, MASKED } formula_kind;

typedef struct formula_entry {
  lk_kernel kernel;
  formula_kind kind;
  int arity;
} formula_entry;

typedef struct derivative_entry {
  lk_kernel kernel;
  const char *operands; /* as written: "(g, a, y)" */
  bool is_identity;
} derivative_entry;

enum { input_a, input_b, input_c };

static formula_entry formulas[LK_FORMULA_COUNT] = {
#define LK_FORMULA(formula, kind, inputs, value, help) {{.name = #formula}, kind, LK_COUNT_ARGUMENTS inputs},
#define LK_DERIVATIVE(formula, input, operands, value)
#include "kernels/formulas/all.def"
};

static derivative_entry derivatives[LK_FORMULA_COUNT][MAX_INPUTS] = {
#define LK_FORMULA(formula, kind, inputs, value, help)
#define LK_DERIVATIVE(formula, input, operands, value) \
  [lk_formula_##formula][input_##input] = {            \
      {.name = #formula "." #input}, #operands, sizeof #value == 2 && #value[0] == 'g'},
#include "kernels/formulas/all.def"
};

/* Returns the saved slot of an operand letter, or -1. */
static int slot_named(char letter) {
  if (letter == 'y') return RESULT_SLOT;
  return letter >= 'a' && letter <= 'c' ? letter - 'a' : -1;
}

/* Tensors with dimensions decide the dtype; scalars and then numbers can only raise its category. */
lk_dtype lk_operands_dtype(const lk_operand *operands, int count) {
  enum { DIMENSIONED, SCALAR, NUMBER, RANKS };
  lk_dtype best[RANKS] = {LK_BOOL, LK_BOOL, LK_BOOL};
  for (int i = 0; i < count; i++) {
    const lk_tensor *tensor = operands[i].tensor;
    lk_dtype number = operands[i].number.dtype == LK_FLOAT64 ? LK_FLOAT32 : operands[i].number.dtype;
    int rank = !tensor ? NUMBER : lk_tensor_ndim(tensor) == 0 ? SCALAR : DIMENSIONED;
    best[rank] = lk_dtype_promote(best[rank], tensor ? tensor->dtype : number);
  }
  lk_dtype dtype = best[DIMENSIONED];
  for (int rank = SCALAR; rank < RANKS; rank++) {
    if (lk_dtype_category(best[rank]) > lk_dtype_category(dtype)) dtype = best[rank];
  }
  return dtype;
}

/* A plan is a call whose operands have been made ready for the kernel. */
typedef struct call_plan {
  lk_shape shape;
  lk_dtype dtype, result_dtype;
  lk_device *device;
  lk_tensor *given[MAX_INPUTS];
  lk_operand operands[MAX_INPUTS];
  lk_tensor *copies[MAX_INPUTS];
} call_plan;

static void release_plan(call_plan *plan) {
  for (int i = 0; i < MAX_INPUTS; i++) lk_tensor_release(plan->copies[i]);
}

static bool may_join_any_device(const lk_tensor *tensor) {
  return lk_tensor_ndim(tensor) == 0 && tensor->storage->device == lk_device_cpu();
}

static lk_status place(call_plan *plan, int arity) {
  const lk_tensor *anchor = NULL;
  for (int i = 0; i < arity; i++) {
    const lk_tensor *tensor = plan->given[i];
    if (!tensor) continue;
    LK_TRY(lk_shape_broadcast(&plan->shape, &tensor->layout.shape, &plan->shape));
    if (may_join_any_device(tensor)) continue;
    if (anchor) LK_TRY(lk_tensor_check_same_device(anchor, tensor));
    anchor = tensor;
  }
  plan->device = anchor ? anchor->storage->device : lk_device_cpu();
  return LK_OK;
}

/* Integer arithmetic wraps, but these return an operand as it is, so a number among them must fit
 * the dtype. */
static bool selects(lk_formula formula) {
  return formula == lk_formula_where || formula == lk_formula_maximum || formula == lk_formula_minimum ||
         formula == lk_formula_clamp_min || formula == lk_formula_clamp_max;
}

static lk_status make_plan(const formula_entry *formula, const lk_operand *inputs, call_plan *plan) {
  for (int i = 0; i < formula->arity; i++) plan->given[i] = inputs[i].tensor;
  LK_TRY(place(plan, formula->arity));
  int masks = formula->kind == MASKED;
  plan->dtype = lk_operands_dtype(inputs + masks, formula->arity - masks);
  if (formula->kind == FLOATING && !lk_dtype_is_floating(plan->dtype)) plan->dtype = LK_FLOAT32;
  plan->result_dtype = formula->kind == PREDICATE ? LK_BOOL : plan->dtype;

  /* Kernels compute 16-bit floats in float32. Only a comparison can tell, so its operands are
   * rounded first. */
  bool rounds = formula->kind == PREDICATE && (plan->dtype == LK_FLOAT16 || plan->dtype == LK_BFLOAT16);
  bool must_fit = !lk_dtype_is_floating(plan->dtype) && selects((lk_formula)(formula - formulas));
  for (int i = 0; i < formula->arity; i++) {
    lk_operand *operand = &plan->operands[i];
    *operand = inputs[i];
    lk_tensor *tensor = operand->tensor;
    if (!tensor) {
      if (rounds || must_fit) LK_TRY(lk_scalar_convert(operand->number, plan->dtype, &operand->number));
    } else if (tensor->storage->device != plan->device || (rounds && tensor->dtype != plan->dtype)) {
      LK_TRY(
          lk_tensor_duplicate(tensor, rounds ? plan->dtype : tensor->dtype, plan->device, &plan->copies[i]));
      operand->tensor = plan->copies[i];
    }
  }
  return LK_OK;
}

/* One operand of the result's whole shape is enough. */
static bool any_keeps_channels_last(const lk_shape *shape, const lk_operand *operands, int count) {
  if (!lk_shape_has_formats(shape)) return false;
  for (int i = 0; i < count; i++) {
    const lk_tensor *x = operands[i].tensor;
    if (lk_tensor_keeps_channels_last(x) && lk_shape_equal(&x->layout.shape, shape)) return true;
  }
  return false;
}

typedef struct formula_state {
  lk_formula formula;
  lk_scalar numbers[MAX_INPUTS + 1]; /* by slot, for the operands that were no tensors */
} formula_state;

static lk_status formula_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const formula_state *state = node->state;
  for (int input = 0; input < node->input_count; input++) {
    derivative_entry *derivative = &derivatives[state->formula][input];
    if (!lk_node_wants(node, input) || !derivative->operands) continue;
    if (derivative->is_identity) {
      lk_tensor_share(grad[0], &into[input]);
      continue;
    }
    lk_operand operands[LK_LOOP_MAX_OPERANDS] = {LK_TENSOR(grad[0])};
    int count = 1;
    for (const char *letter = derivative->operands; *letter; letter++) {
      int slot = slot_named(*letter);
      if (slot >= 0) operands[count++] = (lk_operand){node->saved[slot], state->numbers[slot]};
    }
    bool is_last = true;
    for (int later = input + 1; later < node->input_count; later++)
      is_last = is_last && !lk_node_wants(node, later);
    const lk_shape *shape = &grad[0]->layout.shape;
    bool channels_last = any_keeps_channels_last(shape, operands, count);
    LK_TRY(is_last ? lk_node_reuse_gradient(node, grad[0], channels_last, &into[input])
                   : lk_tensor_new_as(shape, grad[0]->dtype, grad[0]->storage->device, channels_last,
                                      &into[input]));
    LK_TRY(lk_loop_run(&derivative->kernel, grad[0]->dtype, into[input], operands, count));
  }
  return LK_OK;
}

static lk_status formula_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const formula_state *state = node->state;
  LK_AUTO_LIST lk_tensor_list saved = {0};
  LK_TRY(lk_tensor_list_new(RESULT_SLOT + 1, &saved));
  for (int input = 0; input < node->input_count; input++)
    LK_TRY(lk_node_input(node, input, node->saved[input], &saved.items[input]));
  LK_TRY(lk_node_output(node, 0, node->saved[RESULT_SLOT], &saved.items[RESULT_SLOT]));
  lk_operand operands[LK_OPERAND_COUNT] = {[LK_OPERAND_G] = LK_TENSOR(grad[0])};
  for (int slot = 0; slot <= RESULT_SLOT; slot++)
    operands[slot] = (lk_operand){saved.items[slot], state->numbers[slot]};
  for (int input = 0; input < node->input_count; input++) {
    if (lk_node_wants(node, input) && derivatives[state->formula][input].operands)
      LK_TRY(lk_formula_gradient(state->formula, input, operands, &into[input]));
  }
  return LK_OK;
}

static const lk_node_type formula_type = {"elementwise", sizeof(formula_state), .backward = formula_backward,
                                          .differentiable_backward = formula_differentiable};

/* Returns whether the result is a sum of the inputs that need a gradient, each times something that needs
 * none. */
static bool is_linear(lk_formula formula, const lk_edge *inputs) {
  switch (formula) {
  case lk_formula_add:
  case lk_formula_sub:
  case lk_formula_neg: return true;
  case lk_formula_lerp:
  case lk_formula_add_scaled: return !inputs[input_c].node;
  case lk_formula_mul: return !inputs[input_a].node || !inputs[input_b].node;
  case lk_formula_div: return !inputs[input_b].node;
  case lk_formula_where: return !inputs[input_a].node;
  default: return false;
  }
}

static bool is_scaling(lk_formula formula, const lk_node *node, const call_plan *plan) {
  const lk_tensor *constant = plan->given[node->inputs[input_a].node ? input_b : input_a];
  return (formula == lk_formula_mul || formula == lk_formula_div) && node->is_linear &&
         (!constant || lk_tensor_ndim(constant) == 0);
}

static lk_status record(lk_formula formula, const call_plan *plan, lk_tensor *result) {
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&formula_type, plan->given, formulas[formula].arity, result, &node));
  if (!node) return LK_OK;
  node->name = formulas[formula].kernel.name;
  node->is_linear = is_linear(formula, node->inputs);
  node->is_scaling = is_scaling(formula, node, plan);
  formula_state *state = node->state;
  state->formula = formula;
  for (int input = 0; input < node->input_count; input++) {
    state->numbers[input] = plan->operands[input].number;
    const char *letter = node->inputs[input].node ? derivatives[formula][input].operands : NULL;
    for (; letter && *letter; letter++) {
      int slot = slot_named(*letter);
      if (slot < 0 || node->saved[slot]) continue;
      LK_TRY(lk_node_save(node, slot, slot == RESULT_SLOT ? result : plan->operands[slot].tensor));
    }
  }
  return LK_OK;
}

lk_status lk_elementwise(lk_formula formula, const lk_operand *inputs, lk_tensor **out) {
  formula_entry *entry = &formulas[formula];
  __attribute__((cleanup(release_plan))) call_plan plan = {0};
  LK_TRY(make_plan(entry, inputs, &plan));
  LK_AUTO lk_tensor *result = NULL;
  bool channels_last = any_keeps_channels_last(&plan.shape, inputs, entry->arity);
  LK_TRY(lk_tensor_new_as(&plan.shape, plan.result_dtype, plan.device, channels_last, &result));
  LK_TRY(lk_loop_run(&entry->kernel, plan.dtype, result, plan.operands, entry->arity));
  LK_TRY(record(formula, &plan, result));
  return lk_tensor_move(&result, out);
}

/* Backward may need the old values, so the formula reads a copy of each operand that shares the target's
 * memory. */
static lk_status update_in_graph(lk_formula formula, const lk_operand *inputs) {
  lk_tensor *target = inputs[0].tensor;
  __attribute__((cleanup(release_plan))) call_plan before = {0};
  LK_AUTO lk_tensor *after = NULL;
  for (int i = 0; i < formulas[formula].arity; i++) {
    before.operands[i] = inputs[i];
    if (!inputs[i].tensor || inputs[i].tensor->storage != target->storage) continue;
    LK_TRY(lk_clone_keeping_format(inputs[i].tensor, &before.copies[i]));
    before.operands[i].tensor = before.copies[i];
  }
  LK_TRY(lk_elementwise(formula, before.operands, &after));
  return lk_in_place_assign(target, LK_TENSOR(after));
}

lk_status lk_elementwise_in_place(lk_formula formula, const lk_operand *inputs) {
  formula_entry *entry = &formulas[formula];
  lk_tensor *target = inputs[0].tensor;
  LK_REQUIRE(target, "a number cannot be changed in place");
  __attribute__((cleanup(release_plan))) call_plan plan = {0};
  LK_TRY(make_plan(entry, inputs, &plan));
  LK_REQUIRE(lk_shape_equal(&plan.shape, &target->layout.shape),
             "the result has shape %s, which does not fit in place in shape %s", LK_SHAPE_TEXT(&plan.shape),
             LK_SHAPE_TEXT(&target->layout.shape));
  LK_REQUIRE(lk_dtype_category(plan.result_dtype) <= lk_dtype_category(target->dtype),
             "the result is %s, which cannot be stored in place in %s", lk_dtype_name(plan.result_dtype),
             lk_dtype_name(target->dtype));
  LK_REQUIRE(plan.device == target->storage->device, "the result is on %s, but the tensor to change is on %s",
             plan.device->name, target->storage->device->name);
  bool recorded = false;
  LK_TRY(lk_in_place_check(target, plan.given, entry->arity, &recorded));
  if (recorded) return update_in_graph(formula, inputs);

  for (int i = 1; i < entry->arity; i++) {
    if (!plan.operands[i].tensor) continue;
    LK_TRY(lk_tensor_apart_from(plan.operands[i].tensor, target, &plan.copies[i]));
    plan.operands[i].tensor = plan.copies[i];
  }
  target->storage->version++;
  return lk_loop_run(&entry->kernel, plan.dtype, target, plan.operands, entry->arity);
}

/* Each formula that has help is two ops: name, and name_ in place. */

static lk_status call_formula(lk_formula formula, bool in_place, const lk_value *in, lk_results *out) {
  lk_operand operands[MAX_INPUTS] = {0};
  for (int i = 0; i < formulas[formula].arity; i++) operands[i] = in[i].operand;
  if (!in_place) return lk_elementwise(formula, operands, &out->tensor);
  LK_TRY(lk_elementwise_in_place(formula, operands));
  return lk_tensor_share(in[0].tensor, &out->tensor);
}

#define SIGNATURE_1(first) "tensor a -> tensor"
#define SIGNATURE_2(first) first " a, operand b -> tensor"
#define SIGNATURE_3(first) first " a, operand b, operand c -> tensor"
#define LK_FORMULA(name, kind, inputs, value, help)                                \
  LK_OP(name, LK_JOIN(SIGNATURE_, LK_COUNT_ARGUMENTS inputs)("operand"), help) {   \
    return call_formula(lk_formula_##name, false, in, out);                        \
  }                                                                                \
  LK_OP(name##_, LK_JOIN(SIGNATURE_, LK_COUNT_ARGUMENTS inputs)("tensor"), help) { \
    return call_formula(lk_formula_##name, true, in, out);                         \
  }
#define LK_DERIVATIVE(name, input, operands, value)
#include "kernels/formulas/all.def"
