#include "api/values.h"

#include "tensor/claim.h"

#include <string.h>

#define KIND(name) (1U << LK_API_VALUE_##name)
#define NUMBERS (KIND(BOOL) | KIND(INTEGER) | KIND(REAL))
#define LISTS (KIND(INTEGER) | KIND(INTEGERS))

static const struct {
  unsigned kinds;
  const char *description;
} accepted[LK_TYPE_COUNT] = {
    [LK_TYPE_TENSOR] = {KIND(TENSOR), "a tensor"},
    [LK_TYPE_OPERAND] = {KIND(TENSOR) | NUMBERS, "a tensor or a number"},
    [LK_TYPE_TENSORS] = {KIND(TENSORS), "a list of tensors"},
    [LK_TYPE_SCALAR] = {NUMBERS, "a number"},
    [LK_TYPE_NUMBER] = {KIND(INTEGER) | KIND(REAL), "a number"},
    [LK_TYPE_INTEGER] = {KIND(INTEGER), "an integer"},
    [LK_TYPE_INDEX] = {KIND(INTEGER), "an integer"},
    [LK_TYPE_DIMS] = {LISTS, "an integer or a list of them"},
    [LK_TYPE_SHAPE] = {LISTS, "an integer or a list of them"},
    [LK_TYPE_SIZES] = {LISTS, "an integer or a list of them"},
    [LK_TYPE_PADDING] = {LISTS | KIND(STRING), "an integer, a list of them or a string"},
    [LK_TYPE_CUTS] = {LISTS, "an integer or a list of them"},
    [LK_TYPE_EXTENTS] = {LISTS, "an integer or a list of them"},
    [LK_TYPE_GENERATOR] = {KIND(TENSOR), "a tensor that holds a seed and a position"},
    [LK_TYPE_BOOL] = {KIND(BOOL), "a boolean"},
    [LK_TYPE_STRING] = {KIND(STRING), "a string"},
    [LK_TYPE_DTYPE] = {KIND(DTYPE) | KIND(STRING), "a dtype"},
    [LK_TYPE_DEVICE] = {KIND(DEVICE) | KIND(STRING), "a device"},
};

static const char *const kind_names[] = {
    [LK_API_VALUE_NONE] = "nothing",
    [LK_API_VALUE_TENSOR] = "a tensor",
    [LK_API_VALUE_TENSORS] = "a list of tensors",
    [LK_API_VALUE_BOOL] = "a boolean",
    [LK_API_VALUE_INTEGER] = "an integer",
    [LK_API_VALUE_REAL] = "a real number",
    [LK_API_VALUE_INTEGERS] = "a list of integers",
    [LK_API_VALUE_STRING] = "a string",
    [LK_API_VALUE_DTYPE] = "a dtype",
    [LK_API_VALUE_DEVICE] = "a device",
};

static bool is_absent(const lk_api_value *value) {
  return !value || value->kind == LK_API_VALUE_NONE ||
         (value->kind == LK_API_VALUE_TENSOR && !value->as.tensor);
}

static lk_status check_kind(const lk_parameter *parameter, const lk_api_value *value) {
  const char *name = parameter->name;
  int kind = value->kind;
  LK_REQUIRE(kind >= 0 && kind < LK_LENGTH(kind_names), "%s has the kind %d, which is none of lockstep.h's",
             name, kind);
  LK_REQUIRE(accepted[parameter->type].kinds >> kind & 1U, "%s must be %s, got %s", name,
             accepted[parameter->type].description, kind_names[kind]);
  LK_REQUIRE(kind != LK_API_VALUE_STRING || value->as.string, "%s is NULL", name);
  LK_REQUIRE(kind != LK_API_VALUE_DEVICE || value->as.device, "%s is NULL", name);
  if (kind != LK_API_VALUE_INTEGERS) return LK_OK;
  LK_REQUIRE(value->count >= 0, "%s cannot have %lld entries", name, (long long)value->count);
  LK_REQUIRE(value->as.integers || value->count == 0, "%s is NULL", name);
  return LK_OK;
}

static lk_scalar scalar_of(const lk_api_value *value) {
  if (value->kind == LK_API_VALUE_REAL) return lk_scalar_real(value->as.real);
  return value->kind == LK_API_VALUE_BOOL ? lk_scalar_bool(value->as.integer != 0)
                                          : lk_scalar_integer(value->as.integer);
}

static lk_sizes sizes_of(const lk_api_value *value) {
  if (value->kind == LK_API_VALUE_STRING) return (lk_sizes){.rule = value->as.string};
  return value->kind == LK_API_VALUE_INTEGER ? (lk_sizes){&value->as.integer, 1, false}
                                             : (lk_sizes){value->as.integers, value->count, true};
}

static lk_status import_per_dimension(const char *name, const lk_api_value *value, int *count, int64_t *out) {
  lk_sizes sizes = sizes_of(value);
  LK_REQUIRE(sizes.count <= LK_MAX_DIMS, "%s has %lld entries, but a tensor has at most %d dimensions", name,
             (long long)sizes.count, LK_MAX_DIMS);
  *count = (int)sizes.count;
  for (int i = 0; i < *count; i++) out[i] = sizes.size[i];
  return LK_OK;
}

static lk_status import_tensors(const lk_api_value *value, lk_tensor_list *out) {
  LK_TRY(lk_import_list(&(lk_api_tensor_list){(lk_tensor **)value->as.tensors, value->count}, "tensor", out));
  for (int64_t i = 0; i < out->count; i++) LK_TRY(lk_claims_check_read(out->items[i]));
  return LK_OK;
}

static lk_status import_value(const lk_parameter *parameter, const lk_api_value *value, lk_value *out) {
  if (parameter->takes_tensor_too && value->kind == LK_API_VALUE_TENSOR) {
    *out = (lk_value){.given = true, .is_tensor = true, .operand = LK_TENSOR(value->as.tensor)};
    return LK_OK;
  }
  LK_TRY(check_kind(parameter, value));
  bool is_string = value->kind == LK_API_VALUE_STRING;
  *out = (lk_value){.given = true};
  switch (parameter->type) {
  case LK_TYPE_TENSOR:
  case LK_TYPE_GENERATOR:
  case LK_TYPE_OPERAND:
    out->operand =
        value->kind == LK_API_VALUE_TENSOR ? LK_TENSOR(value->as.tensor) : LK_NUMBER(scalar_of(value));
    break;
  case LK_TYPE_TENSORS: return import_tensors(value, &out->tensors);
  case LK_TYPE_SCALAR: out->scalar = scalar_of(value); break;
  case LK_TYPE_NUMBER: out->number = lk_scalar_to_real(scalar_of(value)); break;
  case LK_TYPE_INTEGER: out->integer = value->as.integer; break;
  case LK_TYPE_INDEX:
    /* Ops may add 1 to a position, since no script can give this one. */
    LK_REQUIRE(value->as.integer < INT64_MAX, "%s is out of range", parameter->name);
    out->index = value->as.integer;
    break;
  case LK_TYPE_DIMS: return import_per_dimension(parameter->name, value, &out->dims.count, out->dims.dim);
  case LK_TYPE_SHAPE: return import_per_dimension(parameter->name, value, &out->shape.ndim, out->shape.size);
  case LK_TYPE_SIZES:
  case LK_TYPE_CUTS:
  case LK_TYPE_EXTENTS:
  case LK_TYPE_PADDING: out->sizes = sizes_of(value); break;
  case LK_TYPE_BOOL: out->flag = value->as.integer != 0; break;
  case LK_TYPE_STRING: out->string = value->as.string; break;
  case LK_TYPE_DTYPE:
    return is_string ? lk_dtype_parse(value->as.string, &out->dtype)
                     : lk_import_dtype(value->as.integer, &out->dtype);
  default:
    if (is_string) return lk_device_get(value->as.string, &out->device);
    out->device = value->as.device;
  }
  return LK_OK;
}

static lk_status match(const lk_signature *signature, const lk_api_value *arguments, int count,
                       const lk_api_value **matched) {
  for (int i = 0, next = 0; i < count; i++) {
    const char *name = arguments[i].name;
    int place = name ? 0 : next++;
    while (name && place < signature->count && strcmp(name, signature->parameter[place].name) != 0) place++;
    LK_REQUIRE(name || place < signature->positional_count, "it takes at most %d arguments by position",
               signature->positional_count);
    LK_REQUIRE(place < signature->count, "it has no parameter named \"%s\"", name);
    LK_REQUIRE(!matched[place], "%s is given twice", signature->parameter[place].name);
    matched[place] = &arguments[i];
  }
  return LK_OK;
}

lk_status lk_import_arguments(const lk_signature *signature, const lk_api_value *arguments, int count,
                              lk_value in[LK_MAX_PARAMETERS]) {
  LK_REQUIRE(count >= 0, "it cannot take %d arguments", count);
  LK_REQUIRE(arguments || count == 0, "the arguments are NULL");
  const lk_api_value *matched[LK_MAX_PARAMETERS] = {0};
  LK_TRY(match(signature, arguments, count, matched));
  for (int i = 0; i < signature->count; i++) {
    const lk_parameter *parameter = &signature->parameter[i];
    if (is_absent(matched[i])) {
      LK_REQUIRE(parameter->optional, "argument %s (%s) is missing", parameter->name,
                 lk_type_name(parameter->type));
      in[i] = parameter->fallback;
      continue;
    }
    LK_TRY(import_value(parameter, matched[i], &in[i]));
    /* The op may only take a view of a first tensor, so lk_op_entry_call checks that one. */
    bool is_checked_later = i == 0 && parameter->type == LK_TYPE_TENSOR;
    if (matched[i]->kind == LK_API_VALUE_TENSOR && !is_checked_later)
      LK_TRY(lk_claims_check_read(in[i].tensor));
  }
  return LK_OK;
}

static lk_api_value export_scalar(lk_scalar scalar) {
  if (scalar.dtype == LK_FLOAT64) return LK_API_REAL(scalar.as.real);
  return scalar.dtype == LK_BOOL ? LK_API_FLAG(scalar.as.integer) : LK_API_INTEGER(scalar.as.integer);
}

static lk_api_value export_value(lk_type type, const lk_value *value) {
  if (!value->given) return (lk_api_value){LK_API_VALUE_NONE};
  switch (type) {
  case LK_TYPE_TENSOR:
  case LK_TYPE_OPERAND:
    return value->tensor ? LK_API_TENSOR(value->tensor) : export_scalar(value->operand.number);
  case LK_TYPE_TENSORS: return LK_API_TENSORS(value->tensors.items, value->tensors.count);
  case LK_TYPE_SCALAR: return export_scalar(value->scalar);
  case LK_TYPE_NUMBER: return LK_API_REAL(value->number);
  case LK_TYPE_INTEGER:
  case LK_TYPE_INDEX: return LK_API_INTEGER(value->integer);
  case LK_TYPE_DIMS: return LK_API_INTEGERS(value->dims.dim, value->dims.count);
  case LK_TYPE_SHAPE: return LK_API_INTEGERS(value->shape.size, value->shape.ndim);
  case LK_TYPE_SIZES:
  case LK_TYPE_CUTS:
  case LK_TYPE_EXTENTS:
  case LK_TYPE_PADDING:
    return value->sizes.rule ? LK_API_STRING(value->sizes.rule)
                             : LK_API_INTEGERS(value->sizes.size, value->sizes.count);
  case LK_TYPE_BOOL: return LK_API_FLAG(value->flag);
  case LK_TYPE_STRING: return LK_API_STRING(value->string);
  case LK_TYPE_DTYPE: return LK_API_DTYPE(value->dtype);
  default: return LK_API_DEVICE(value->device);
  }
}

void lk_export_arguments(const lk_signature *signature, const lk_value *in,
                         lk_api_value out[LK_MAX_PARAMETERS]) {
  for (int i = 0; i < signature->count; i++) out[i] = export_value(signature->parameter[i].type, &in[i]);
}
