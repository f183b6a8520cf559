/* Ops that programs and plug-ins define: their checks, their calls, and their nodes in the graph. */
#include "api/values.h"

#include "autograd/graph.h"
#include "ops/autocast.h"
#include "ops/registry.h"
#include "tensor/copy.h"

#include <string.h>

/* A node saves each tensor argument in turn, and the result in its last slot. */
enum { RESULT_SLOT = LK_MAX_SAVED - 1, LONGEST_NAME = 63 };

typedef struct defined_op {
  lk_op_entry entry; /* first, so that a pointer to it points to the whole */
  lk_op op;
  lk_api_op_definition definition;
  char text[]; /* its name, signature and help */
} defined_op;

typedef struct node_state {
  const defined_op *defined;
  lk_api_value in[LK_MAX_PARAMETERS]; /* with no tensors, which the node saves */
  void *copies[LK_MAX_PARAMETERS];    /* of the strings and lists that those point to */
} node_state;

typedef lk_api_status (*user_function)(const lk_api_call *call, lk_tensor **out);

/* An op is composed if it has no backward, and then it runs under the caller's settings. The scopes restore
 * the chain on the way out, even if the function has left one of its own open. */
static lk_status run_user_function(user_function function, bool is_composed, const lk_api_call *call,
                                   lk_tensor **out) {
  LK_SCOPE(&lk_grad_scope_key, is_composed && lk_grad_is_enabled());
  lk_scope autocast = {&lk_autocast_scope_key, 0, NULL, lk_scope_innermost()};
  if (!is_composed) lk_scope_switch(&autocast);
  LK_ENTER();
  return lk_import_status(function(call, out));
}

/* Backward */

static lk_status take_gradients(lk_node *node, lk_tensor *const *grads, const bool *wanted,
                                lk_tensor **into) {
  const lk_signature *signature = ((const node_state *)node->state)->defined->entry.signature;
  for (int i = 0; i < signature->count; i++) {
    if (!wanted[i]) continue;
    const char *name = signature->parameter[i].name;
    const lk_shape *shape = &node->inputs[i].node->outputs[node->inputs[i].output].shape;
    LK_REQUIRE(grads[i], "it gave no gradient for %s", name);
    LK_REQUIRE(lk_shape_expands_to(shape, &grads[i]->layout.shape),
               "it gave a gradient of shape %s for %s, which has shape %s",
               LK_SHAPE_TEXT(&grads[i]->layout.shape), name, LK_SHAPE_TEXT(shape));
    LK_TRY(lk_tensor_alias(grads[i], grads[i]->layout, &into[i]));
  }
  return LK_OK;
}

static lk_status backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const node_state *state = node->state;
  const defined_op *defined = state->defined;
  lk_api_value in[LK_MAX_PARAMETERS];
  bool wanted[LK_MAX_PARAMETERS] = {0};
  for (int i = 0, slot = 0; i < node->input_count; i++) {
    in[i] = state->in[i];
    if (in[i].kind == LK_API_VALUE_TENSOR) in[i].as.tensor = node->saved[slot++];
    wanted[i] = lk_node_wants(node, i);
  }
  LK_AUTO_LIST lk_tensor_list grads = {0};
  LK_TRY(lk_tensor_list_new(LK_MAX_PARAMETERS, &grads));
  lk_api_call call = {in, defined->definition.context, grad[0], node->saved[RESULT_SLOT], wanted};
  lk_status status = run_user_function(defined->definition.backward, false, &call, grads.items);
  if (status == LK_OK) status = take_gradients(node, grads.items, wanted, into);
  if (status != LK_OK) lk_error_prefix("the backward of %s", defined->op.name);
  return status;
}

static void destroy_state(lk_node *node) {
  for (int i = 0; i < LK_MAX_PARAMETERS; i++) free(((node_state *)node->state)->copies[i]);
}

static lk_status keep_argument(lk_api_value *value, void **copy) {
  bool is_string = value->kind == LK_API_VALUE_STRING;
  if (!is_string && (value->kind != LK_API_VALUE_INTEGERS || value->count == 0)) return LK_OK;
  size_t bytes = is_string ? strlen(value->as.string) + 1 : (size_t)value->count * sizeof(int64_t);
  LK_TRY(lk_heap_new((void *)copy, bytes, 1));
  if (is_string)
    value->as.string = memcpy(*copy, value->as.string, bytes);
  else
    value->as.integers = memcpy(*copy, value->as.integers, bytes);
  return LK_OK;
}

static lk_status record(const defined_op *defined, const lk_api_value *in, lk_tensor *const *inputs,
                        lk_tensor **result) {
  static const lk_node_type type = {"defined op", sizeof(node_state), backward, destroy_state};
  int count = defined->entry.signature->count;
  if (!lk_graph_needed(inputs, count) || !lk_dtype_is_floating((*result)->dtype)) return LK_OK;
  /* Forward may have returned an argument, a view, or a tensor that it keeps. None of those can take a
   * history. */
  if (!lk_tensor_is_exclusive(*result)) {
    LK_AUTO lk_tensor *copy = NULL;
    LK_TRY(lk_tensor_duplicate(*result, (*result)->dtype, lk_tensor_device(*result), &copy));
    lk_tensor_move(&copy, result);
  }
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, inputs, count, *result, &node));
  node_state *state = node->state;
  node->name = defined->op.name;
  state->defined = defined;
  for (int i = 0, slot = 0; i < count; i++) {
    state->in[i] = inputs[i] ? LK_API_TENSOR(NULL) : in[i];
    LK_TRY(inputs[i] ? lk_node_save(node, slot++, inputs[i])
                     : keep_argument(&state->in[i], &state->copies[i]));
  }
  return defined->definition.backward_needs_result ? lk_node_save(node, RESULT_SLOT, *result) : LK_OK;
}

/* Forward */

static bool needs_gradient(const lk_api_value *in, int count) {
  for (int i = 0; i < count; i++) {
    if (in[i].kind == LK_API_VALUE_TENSOR && lk_graph_needed(&in[i].as.tensor, 1)) return true;
    if (in[i].kind == LK_API_VALUE_TENSORS && lk_graph_needed(in[i].as.tensors, in[i].count)) return true;
  }
  return false;
}

static bool has_history(const lk_tensor *result) { return result && lk_tensor_requires_grad(result); }

static lk_status call_defined(const lk_op_entry *entry, const lk_value *arguments, lk_results *out) {
  const defined_op *defined = (const defined_op *)entry;
  int count = entry->signature->count;
  lk_api_value in[LK_MAX_PARAMETERS];
  lk_tensor *inputs[LK_MAX_PARAMETERS] = {0}, *results[2] = {0};
  uint64_t versions[LK_MAX_PARAMETERS] = {0};
  lk_export_arguments(entry->signature, arguments, in);
  for (int i = 0; i < count; i++) {
    if (in[i].kind != LK_API_VALUE_TENSOR) continue;
    inputs[i] = in[i].as.tensor;
    versions[i] = lk_tensor_version(inputs[i]);
  }
  bool is_recorded = needs_gradient(in, count);
  LK_REQUIRE(!is_recorded || !entry->is_in_place,
             "it works in place and has no backward, so it cannot take a tensor that requires a gradient");

  lk_api_call call = {in, defined->definition.context};
  lk_status status =
      run_user_function(defined->definition.forward, !defined->definition.backward, &call, results);
  *out = (lk_results){results[0], results[1]};
  LK_TRY(status);
  LK_REQUIRE(out->tensor && !out->second == (entry->results == LK_RESULT_TENSOR),
             "its forward did not give the results that its signature declares, \"%s\"",
             entry->signature->results);
  if (!is_recorded) return LK_OK;
  for (int i = 0; i < count; i++) {
    LK_REQUIRE(!inputs[i] || lk_tensor_version(inputs[i]) == versions[i],
               "its forward wrote to %s, so the gradient would be wrong",
               entry->signature->parameter[i].name);
  }
  if (defined->definition.backward) return record(defined, in, inputs, &out->tensor);
  /* A kernel's result has no history, so its part of the gradient would be dropped in silence. */
  LK_REQUIRE(
      !lk_dtype_is_floating(out->tensor->dtype) || has_history(out->tensor) || has_history(out->second),
      "it has no backward, but an argument requires a gradient; detach that argument, or define a backward");
  return LK_OK;
}

/* Defining */

static lk_status check_name(const char *name) {
  size_t length = strlen(name);
  LK_REQUIRE(name[0] >= 'a' && name[0] <= 'z' && length <= LONGEST_NAME &&
                 strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_") == length,
             "a name has at most %d lower-case letters, digits and underscores, and starts with a letter",
             LONGEST_NAME);
  LK_REQUIRE(!lk_registry_find(name), "there is already an op of that name");
  return LK_OK;
}

static lk_status check_signature(const defined_op *defined) {
  const lk_op_entry *entry = &defined->entry;
  int tensors = 0;
  bool has_list = false;
  for (int i = 0; i < entry->signature->count; i++) {
    lk_type type = entry->signature->parameter[i].type;
    LK_REQUIRE(type != LK_TYPE_GENERATOR && !entry->signature->parameter[i].takes_tensor_too,
               "only a built-in op can have a parameter of the type of %s",
               entry->signature->parameter[i].name);
    tensors += type == LK_TYPE_TENSOR || type == LK_TYPE_OPERAND;
    has_list |= type == LK_TYPE_TENSORS;
  }
  LK_REQUIRE(strcmp(entry->signature->results, "tensor") == 0 ||
                 strcmp(entry->signature->results, "tensor, tensor") == 0,
             "its result must be \"tensor\" or \"tensor, tensor\"");
  LK_REQUIRE(
      !defined->definition.backward ||
          (entry->results == LK_RESULT_TENSOR && tensors <= RESULT_SLOT && !has_list && !entry->is_in_place),
      "an op with a backward gives one tensor, takes at most %d and no list of them, and is not in place",
      RESULT_SLOT);
  return LK_OK;
}

static const char *append(char **end, const char *text) {
  const char *copy = *end;
  *end = stpcpy(*end, text) + 1;
  return copy;
}

static lk_status define(const lk_api_op_definition *given) {
  LK_TRY(check_name(given->name));
  const char *help = given->help ? given->help : "";
  defined_op *defined = NULL;
  size_t text_bytes = strlen(given->name) + strlen(given->signature) + strlen(help) + 3;
  LK_TRY(lk_heap_new((void *)&defined, 1, sizeof *defined + text_bytes));
  char *end = defined->text;
  defined->op.name = append(&end, given->name);
  defined->op.signature = append(&end, given->signature);
  defined->op.help = append(&end, help);
  defined->entry = (lk_op_entry){&defined->op, call_defined};
  defined->definition = *given;
  lk_status status = lk_op_entry_parse(&defined->entry);
  if (status == LK_OK) status = check_signature(defined);
  if (status == LK_OK) status = lk_registry_add(&defined->entry);
  if (status == LK_OK) return LK_OK;
  free((void *)defined->entry.signature);
  free(defined);
  return status;
}

lk_api_status lk_api_op_define(const lk_api_op_definition *definition) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(definition);
  LK_REQUIRE_GIVEN(definition->name);
  LK_REQUIRE_GIVEN(definition->signature);
  LK_REQUIRE_GIVEN(definition->forward);
  lk_status status = define(definition);
  if (status != LK_OK) lk_error_prefix("cannot define the op \"%s\"", definition->name);
  return status;
}
