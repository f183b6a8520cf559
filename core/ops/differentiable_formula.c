/* A formula's derivative is a C expression, which the back ends compile into a kernel. This file reads the
 * text of the same expression, and evaluates it with recorded ops. A formula therefore has derivatives of
 * every order, with no further rows or kernels.
 *
 * The expression may use C's arithmetic, comparisons, logic and ?:, casts to T, and any function that has a
 * formula of the same name. Everything is computed in T, the widened dtype of the gradient. */
#include "ops/differentiable.h"

#include "kernels/formulas/support.h"
#include "ops/copy.h"
#include "tensor/copy.h"

#include <ctype.h>
#include <string.h>

static const struct {
  const char *name;
  int arity;
} functions[LK_FORMULA_COUNT] = {
#define LK_FORMULA(name, kind, inputs, value, help) {#name, LK_COUNT_ARGUMENTS inputs},
#define LK_DERIVATIVE(name, input, operands, value)
#include "kernels/formulas/all.def"
};

/* These helpers become ops. Unlike ?:, minimum and maximum halve the gradient at a tie, which is what keeps
 * min(x, 0) + abs(x) / 2 smooth at 0. */
#pragma push_macro("LK_MIN")
#pragma push_macro("LK_MAX")
#undef LK_MIN
#undef LK_MAX
#undef LK_INTEGER_OR_REAL
#undef LK_REAL_FLOOR_DIVIDE
#define LK_MIN minimum
#define LK_MAX maximum
#define LK_INTEGER_OR_REAL(integer, real) (real)
#define LK_REAL_FLOOR_DIVIDE floor_divide
#define TEXT(...) #__VA_ARGS__

static const char *const expressions[LK_FORMULA_COUNT][LK_OPERAND_Y] = {
#define INPUT_a LK_OPERAND_A
#define INPUT_b LK_OPERAND_B
#define INPUT_c LK_OPERAND_C
#define LK_FORMULA(name, kind, inputs, value, help)
#define LK_DERIVATIVE(name, input, operands, value) [lk_formula_##name][INPUT_##input] = TEXT(value),
#include "kernels/formulas/all.def"
};

#pragma pop_macro("LK_MIN")
#pragma pop_macro("LK_MAX")

/* A branch is one side of a ?: that is being evaluated. */
typedef struct branch {
  lk_operand condition;
  bool when;
  const struct branch *outer;
} branch;

typedef struct evaluation {
  const char *name, *next;
  const lk_operand *operands;
  lk_dtype dtype;
  lk_device *device;
  const branch *branch;
} evaluation;

static void release(lk_operand *value) { lk_tensor_clear(&value->tensor); }
#define AUTO_OPERAND __attribute__((cleanup(release)))

/* Reading */

/* Moves past `text` if that comes next. Spaces do not count on either side. */
static bool accept(evaluation *e, const char *text) {
  const char *next = e->next;
  for (; *text; text++) {
    if (*text == ' ') continue;
    next += strspn(next, " ");
    if (*next++ != *text) return false;
  }
  e->next = next + strspn(next, " ");
  return true;
}

static lk_status refuse(const evaluation *e) {
  return LK_FAIL(LK_ERROR_AUTOGRAD,
                 "%s has no second derivative, so create_graph cannot go through it: no op stands for "
                 "\"%.24s\" in its derivative",
                 e->name, e->next);
}

static lk_status expect(evaluation *e, const char *text) { return accept(e, text) ? LK_OK : refuse(e); }

/* Computing */

/* Makes a value a tensor of dtype T. */
static lk_status lift(const evaluation *e, lk_operand *value) {
  if (value->tensor) return lk_to(value->tensor, e->dtype, e->device, &value->tensor);
  LK_TRY(lk_tensor_new(&(lk_shape){0}, e->dtype, e->device, &value->tensor));
  return lk_tensor_fill(value->tensor, value->number);
}

/* Applies a formula, and leaves the result in `out`, which may be one of the arguments. Numbers alone would
 * give a float32 result on the CPU, so one of them is lifted. */
static lk_status apply(const evaluation *e, lk_formula formula, const lk_operand *arguments,
                       lk_operand *out) {
  LK_AUTO_LIST lk_tensor_list held = {0};
  lk_operand lifted[LK_OPERAND_Y] = {0};
  int arity = functions[formula].arity;
  bool has_tensor = false;
  LK_TRY(lk_tensor_list_new(arity, &held));
  for (int i = arity; i-- > 0;) {
    lifted[i] = arguments[i];
    int first_value = formula == lk_formula_where;
    if (i < first_value || (!lifted[i].tensor && (has_tensor || i > first_value))) continue;
    has_tensor = true;
    lk_tensor_retain(lifted[i].tensor);
    lk_status status = lift(e, &lifted[i]);
    held.items[i] = lifted[i].tensor;
    LK_TRY(status);
  }
  return lk_elementwise(formula, lifted, &out->tensor);
}
#define APPLY(e, name, out, ...) apply(e, lk_formula_##name, (lk_operand[LK_OPERAND_Y]){__VA_ARGS__}, out)

/* Both sides of a ?: are computed everywhere. Where a side is not chosen its slope may be infinite, and zero
 * times that is NaN, so a `where` keeps that gradient from the operand. */
static lk_status read_operand(const evaluation *e, int index, lk_operand *out) {
  out->number = e->operands[index].number;
  lk_tensor_share(e->operands[index].tensor, &out->tensor);
  for (const branch *side = e->branch; side && lk_graph_needed(&out->tensor, 1); side = side->outer) {
    lk_operand one = LK_INTEGER(1);
    LK_TRY(APPLY(e, where, out, side->condition, side->when ? *out : one, side->when ? one : *out));
  }
  return LK_OK;
}

/* The grammar. Its depth is that of the formulas, which are part of the source. */
/* NOLINTBEGIN(misc-no-recursion) */

static lk_status conditional(evaluation *e, lk_operand *out);

static int find_function(const char *name, size_t length) {
  static const char *const synonyms[][2] = {{"fabs", "abs"}, {"rint", "round"}};
  for (int i = 0; i < LK_LENGTH(synonyms); i++) {
    if (strlen(synonyms[i][0]) == length && strncmp(synonyms[i][0], name, length) == 0)
      return find_function(synonyms[i][1], strlen(synonyms[i][1]));
  }
  for (int i = 0; i < LK_FORMULA_COUNT; i++) {
    if (strlen(functions[i].name) == length && strncmp(functions[i].name, name, length) == 0) return i;
  }
  return -1;
}

static void release_arguments(lk_operand (*arguments)[LK_OPERAND_Y]) {
  for (int i = 0; i < LK_OPERAND_Y; i++) release(&(*arguments)[i]);
}

static lk_status call(evaluation *e, size_t length, lk_operand *out) {
  int formula = find_function(e->next, length);
  if (formula < 0) return refuse(e);
  e->next += length;
  __attribute__((cleanup(release_arguments))) lk_operand arguments[LK_OPERAND_Y] = {0};
  for (int i = 0; i < functions[formula].arity; i++) {
    LK_TRY(expect(e, i == 0 ? "(" : ","));
    LK_TRY(conditional(e, &arguments[i]));
  }
  LK_TRY(expect(e, ")"));
  return apply(e, (lk_formula)formula, arguments, out);
}

static lk_status unary(evaluation *e, lk_operand *out) {
  static const char letters[] = "abcyg";
  if (accept(e, "(T)")) return unary(e, out);
  if (accept(e, "!")) {
    LK_TRY(unary(e, out));
    return APPLY(e, logical_not, out, *out);
  }
  if (accept(e, "-")) {
    LK_TRY(unary(e, out));
    if (out->tensor) return APPLY(e, neg, out, *out);
    out->number = lk_scalar_real(-lk_scalar_to_real(out->number));
    return LK_OK;
  }
  if (accept(e, "(")) {
    LK_TRY(conditional(e, out));
    return expect(e, ")");
  }
  size_t length = 0;
  while (isalnum((unsigned char)e->next[length]) || e->next[length] == '_') length++;
  if (length == 1 && strchr(letters, *e->next))
    return read_operand(e, (int)(strchr(letters, *e->next++) - letters), out);
  char *end = NULL;
  double number = strtod(e->next, &end);
  if (end == e->next) return call(e, length, out);
  e->next = end + (*end == 'F');
  release(out);
  *out = LK_REAL(*end == 'F' ? (double)(float)number : number);
  return LK_OK;
}

/* Reads a divisor of the form (1 + exp(u)), and gives its reciprocal as sigmoid(-u). Where the exponential
 * overflows, the slope of the quotient would be NaN. */
static lk_status logistic_divisor(evaluation *e, lk_operand *out, bool *found) {
  const char *start = e->next;
  if (!accept(e, "(1 + exp(")) return LK_OK;
  LK_TRY(conditional(e, out));
  *found = accept(e, "))");
  if (!*found) {
    e->next = start;
    return LK_OK;
  }
  LK_TRY(APPLY(e, neg, out, *out));
  return APPLY(e, sigmoid, out, *out);
}

/* An operator that starts with another comes before it. */
static const struct {
  const char *text;
  int precedence;
  lk_formula formula;
} operators[] = {
    {"||", 1, lk_formula_logical_or}, {"&&", 2, lk_formula_logical_and}, {"==", 3, lk_formula_eq},
    {"!=", 3, lk_formula_ne},         {"<=", 4, lk_formula_le},          {">=", 4, lk_formula_ge},
    {"<", 4, lk_formula_lt},          {">", 4, lk_formula_gt},           {"+", 5, lk_formula_add},
    {"-", 5, lk_formula_sub},         {"*", 6, lk_formula_mul},          {"/", 6, lk_formula_div}};

/* Evaluates the operators whose precedence is above `lowest`. */
static lk_status binary(evaluation *e, int lowest, lk_operand *out) {
  LK_TRY(unary(e, out));
  for (;;) {
    int i = 0;
    while (i < LK_LENGTH(operators) && !(operators[i].precedence > lowest && accept(e, operators[i].text)))
      i++;
    if (i == LK_LENGTH(operators)) return LK_OK;
    AUTO_OPERAND lk_operand right = {0};
    bool is_logistic = false;
    if (operators[i].formula == lk_formula_div) LK_TRY(logistic_divisor(e, &right, &is_logistic));
    if (!is_logistic) LK_TRY(binary(e, operators[i].precedence, &right));
    LK_TRY(apply(e, is_logistic ? lk_formula_mul : operators[i].formula,
                 (lk_operand[LK_OPERAND_Y]){*out, right}, out));
  }
}

static lk_status evaluate_branch(evaluation *e, lk_operand condition, bool when, lk_operand *out) {
  branch side = {condition, when, e->branch};
  bool is_lone_operand = e->next[0] && strchr(":)", e->next[1 + strspn(e->next + 1, " ")]);
  if (!is_lone_operand) e->branch = &side;
  lk_status status = conditional(e, out);
  e->branch = side.outer;
  return status;
}

static lk_status conditional(evaluation *e, lk_operand *out) {
  LK_TRY(binary(e, 0, out));
  if (!accept(e, "?")) return LK_OK;
  AUTO_OPERAND lk_operand chosen = {0};
  AUTO_OPERAND lk_operand otherwise = {0};
  if (!out->tensor || out->tensor->dtype != LK_BOOL) LK_TRY(APPLY(e, ne, out, *out, LK_INTEGER(0)));
  LK_TRY(evaluate_branch(e, *out, true, &chosen));
  LK_TRY(expect(e, ":"));
  LK_TRY(evaluate_branch(e, *out, false, &otherwise));
  return APPLY(e, where, out, *out, chosen, otherwise);
}

/* NOLINTEND(misc-no-recursion) */

lk_status lk_formula_gradient(lk_formula formula, int input, const lk_operand operands[LK_OPERAND_COUNT],
                              lk_tensor **out) {
  const lk_tensor *grad = operands[LK_OPERAND_G].tensor;
  const char *text = expressions[formula][input];
  evaluation e = {functions[formula].name, text, operands, lk_dtype_widened(grad->dtype),
                  grad->storage->device};
  AUTO_OPERAND lk_operand result = {0};
  LK_TRY(conditional(&e, &result));
  if (*e.next) return refuse(&e);
  if (!result.tensor || !lk_shape_equal(&result.tensor->layout.shape, &grad->layout.shape)) {
    AUTO_OPERAND lk_operand zeros = {0};
    LK_TRY(lk_tensor_zeros(&grad->layout.shape, e.dtype, e.device, &zeros.tensor));
    LK_TRY(APPLY(&e, add, &result, zeros, result));
  }
  /* An operand that is only compared, as relu's is, has a second derivative of zero. As in PyTorch, it gets
   * that zero, so that what it was computed from does not count as unused. */
  for (int i = 0; i < LK_OPERAND_G && strpbrk(text, "<>"); i++) {
    if (lk_graph_needed(&operands[i].tensor, 1))
      LK_TRY(APPLY(&e, where, &result, LK_INTEGER(1), result, operands[i]));
  }
  return lk_tensor_move(&result.tensor, out);
}
