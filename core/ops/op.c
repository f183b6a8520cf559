#include "ops/op.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

LK_LIST(lk_ops, lk_op, first_op, end_of_ops);

#define NAME(type, name) name,
static const char *const type_names[] = {LK_PARAMETER_TYPES(NAME)};

int lk_op_count(void) { return (int)(end_of_ops - first_op); }

const lk_op *lk_op_at(int index) { return first_op[index]; }

const char *lk_type_name(lk_type type) { return type_names[type]; }

lk_status lk_dims_resolve(const lk_dims *dims, const lk_shape *shape, unsigned *out) {
  unsigned all = (1U << shape->ndim) - 1, named = 0;
  for (int i = 0; dims && i < dims->count; i++) {
    int dim = 0;
    LK_TRY(lk_shape_dim(shape, dims->dim[i], &dim));
    LK_REQUIRE(!(named >> dim & 1U), "dimension %d is named twice", dim + 1);
    named |= 1U << dim;
  }
  *out = dims ? named & all : all;
  return LK_OK;
}

void lk_results_clear(lk_results *results) {
  lk_tensor_clear(&results->tensor);
  lk_tensor_clear(&results->second);
  lk_tensor_clear(&results->third);
  if (results->list.items) lk_tensor_list_clear(&results->list);
}

static lk_status parse_default(lk_parameter *parameter) {
  const char *text = parameter->default_text;
  lk_value *value = &parameter->fallback;
  int64_t integer = strtoll(text, NULL, 10);
  parameter->optional = value->given = true;
  switch (parameter->type) {
  case LK_TYPE_NUMBER: value->number = strtod(text, NULL); break;
  case LK_TYPE_INTEGER: value->integer = integer; break;
  case LK_TYPE_INDEX: value->index = integer > 0 ? integer - 1 : integer; break;
  case LK_TYPE_BOOL: value->flag = strcmp(text, "true") == 0; break;
  case LK_TYPE_STRING: value->string = text; break;
  default: return LK_FAIL(LK_ERROR_ARGUMENT, "parameter %s cannot have a default", parameter->name);
  }
  return LK_OK;
}

static lk_status parse_parameter(const char *text, lk_parameter *parameter) {
  char type[24];
  int fields =
      sscanf(text, " %23[a-z?|] %23[a-z_0-9] = %15[^, ]", type, parameter->name, parameter->default_text);
  LK_REQUIRE(fields >= 2, "cannot read the signature at \"%s\"", text);
  parameter->optional = strchr(type, '?') != NULL;
  type[strcspn(type, "?")] = '\0';
  char *alternative = strchr(type, '|');
  parameter->takes_tensor_too = alternative && strcmp(alternative, "|tensor") == 0;
  if (parameter->takes_tensor_too) *alternative = '\0';
  for (int candidate = 0; candidate < LK_TYPE_COUNT; candidate++) {
    if (strcmp(type, type_names[candidate]) != 0) continue;
    parameter->type = (lk_type)candidate;
    return fields == 3 ? parse_default(parameter) : LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT, "unknown parameter type \"%s\"", type);
}

lk_status lk_signature_parse(const char *text, lk_signature *out) {
  const char *arrow = strstr(text, "->");
  LK_REQUIRE(arrow, "the signature \"%s\" has no result", text);
  *out = (lk_signature){.results = arrow + 2 + strspn(arrow + 2, " ")};
  bool positional = true;
  for (const char *item = text; item < arrow; item += strcspn(item, ",") + 1) {
    if (item[strspn(item, " ")] == '*') {
      positional = false;
      continue;
    }
    LK_REQUIRE(out->count < LK_MAX_PARAMETERS, "the signature \"%s\" is too long", text);
    LK_TRY(parse_parameter(item, &out->parameter[out->count++]));
    out->positional_count += positional;
  }
  return LK_OK;
}
