/* An op is a function on tensors that scripts can call by name. Its C function checks the arguments, runs
 * kernels (kernels/), and records a node for backward if one is needed. An op checks all that a kernel's
 * contract assumes, so that no script can crash a kernel.
 *
 *
 * An op has one declaration, from which its bindings, help and editor annotations are all made. The registry
 * lists the declarations (registry.h). A formula is an element-wise op that is written as one expression
 * (kernels/formulas/).
 *
 * A signature reads "tensor x, dims? dim, *, bool keepdim = false -> tensor". A `?` marks a parameter that
 * may be left out. Any parameter may be given by name, and those after `*` only so. Defaults count from 1, as
 * scripts do. A parameter whose type ends in `|tensor` takes a tensor too. A script may write a list that is
 * the last positional parameter as several arguments. It may skip a first parameter that has a default, if
 * the second is required and a list follows that. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

#define LK_PARAMETER_TYPES(X)                                                       \
  X(LK_TYPE_TENSOR, "tensor")                                                       \
  X(LK_TYPE_OPERAND, "operand") /* a tensor or a number */                          \
  X(LK_TYPE_TENSORS, "tensors")                                                     \
  X(LK_TYPE_SCALAR, "scalar") /* an integer, a float or a boolean */                \
  X(LK_TYPE_NUMBER, "number")                                                       \
  X(LK_TYPE_INTEGER, "integer")                                                     \
  X(LK_TYPE_INDEX, "index") /* a dimension or a position */                         \
  X(LK_TYPE_DIMS, "dims")   /* one dimension or several */                          \
  X(LK_TYPE_SHAPE, "shape")                                                         \
  X(LK_TYPE_SIZES, "sizes")         /* one size or any number of them */            \
  X(LK_TYPE_PADDING, "padding")     /* sizes, or a rule such as "same" */           \
  X(LK_TYPE_CUTS, "cuts")           /* a number of parts, or a list of positions */ \
  X(LK_TYPE_EXTENTS, "extents")     /* sizes, with -1 where a list has a gap */     \
  X(LK_TYPE_GENERATOR, "generator") /* its state, as a tensor (ops/generator.h) */  \
  X(LK_TYPE_BOOL, "bool")                                                           \
  X(LK_TYPE_STRING, "string")                                                       \
  X(LK_TYPE_DTYPE, "dtype")                                                         \
  X(LK_TYPE_DEVICE, "device")

#define LK_TYPE_ENUMERATOR(type, name) type,
typedef enum lk_type { LK_PARAMETER_TYPES(LK_TYPE_ENUMERATOR) LK_TYPE_COUNT } lk_type;

/* These dimensions count from 0 or from the end. */
typedef struct lk_dims {
  int count;
  int64_t dim[LK_MAX_DIMS];
} lk_dims;

/* Sets bit d for each dimension d that is named, once at most. NULL names them all. */
lk_status lk_dims_resolve(const lk_dims *dims, const lk_shape *shape, unsigned *out);

typedef struct lk_sizes {
  const int64_t *size;
  int64_t count;
  bool is_list;
  const char *rule; /* for padding that is given by name */
} lk_sizes;

typedef struct lk_value {
  bool given;     /* false for an optional parameter that was left out */
  bool is_tensor; /* a tensor was given for a parameter whose type ends in `|tensor` */
  union {
    lk_tensor *tensor; /* also readable as `operand` */
    lk_operand operand;
    lk_tensor_list tensors;
    lk_scalar scalar;
    double number;
    int64_t integer, index;
    lk_dims dims;
    lk_shape shape;
    lk_sizes sizes;
    bool flag;
    const char *string;
    lk_dtype dtype;
    lk_device *device;
  };
} lk_value;

/* An op sets `tensor` (and perhaps `second` and `third`), or `list`, or `truth`. */
typedef struct lk_results {
  lk_tensor *tensor, *second, *third;
  lk_tensor_list list;
  bool truth;
} lk_results;

typedef struct lk_op {
  const char *name, *signature;
  const char *help; /* NULL for an op that scripts do not see */
  bool functional;  /* it belongs in nn.functional rather than with the tensor methods */
  lk_status (*call)(const lk_value *in, lk_results *out);
} lk_op;

/* Declares an op. A body follows, which unpacks `in` for the op's C function. */
#define LK_OP(name, signature, help) LK_OP_IN(false, name, signature, help)
#define LK_FUNCTIONAL_OP(name, signature, help) LK_OP_IN(true, name, signature, help)
#define LK_OP_IN(functional, name, signature, help)                                 \
  static lk_status call_##name(const lk_value *in, lk_results *out);                \
  static const lk_op op_##name = {#name, signature, help, functional, call_##name}; \
  LK_ENLIST(lk_ops, lk_op, &op_##name);                                             \
  static lk_status call_##name(const lk_value *in, lk_results *out)

enum { LK_MAX_PARAMETERS = 8 };

typedef struct lk_parameter {
  lk_type type;
  char name[24], default_text[16];
  bool optional, takes_tensor_too;
  lk_value fallback;
} lk_parameter;

typedef struct lk_signature {
  int count, positional_count;
  lk_parameter parameter[LK_MAX_PARAMETERS];
  const char *results;
} lk_signature;

int lk_op_count(void);
const lk_op *lk_op_at(int index);
/* `out` must not move afterwards: a default string points into it. */
lk_status lk_signature_parse(const char *text, lk_signature *out);
const char *lk_type_name(lk_type type);
void lk_results_clear(lk_results *results);

LK_END_C
