/* Converts nested Lua tables to tensors, and back. */
#include "bind/interrupt.h"
#include "bind/tensor/tensor.h"

#include "base/text.h"

enum { MOST_LISTED = 1 << 27 }; /* entries; beyond this, the tables alone take gigabytes */

typedef struct walk {
  lua_State *L;
  lk_shape shape;
  lk_dtype dtype;
  bool is_dtype_chosen;
  char *element;
  int64_t path[LK_MAX_DIMS];
} walk;

static _Noreturn void reject(const walk *at, int depth, const char *expected, const char *found) {
  char path[LK_MAX_DIMS * 24];
  lk_text text = lk_text_over(path, sizeof path);
  for (int dim = 0; dim < depth; dim++) lk_text_add(&text, "[%lld]", (long long)at->path[dim]);
  bind_error(at->L, "tensor", "data%s must be %s, got %s", path, expected, found);
}

/* The first entry at each depth decides the shape, and the first element whether the dtype is bool. */
static void measure(walk *at) {
  lua_State *L = at->L;
  lua_pushvalue(L, 1);
  while (lua_istable(L, -1)) {
    if (at->shape.ndim == LK_MAX_DIMS)
      bind_error(L, "tensor", "the table is nested deeper than %d dimensions, or holds itself", LK_MAX_DIMS);
    at->shape.size[at->shape.ndim++] = (int64_t)lua_rawlen(L, -1);
    lua_rawgeti(L, -1, 1);
    lua_remove(L, -2);
  }
  at->dtype = lua_isboolean(L, -1) ? LK_BOOL : LK_FLOAT32;
  lua_pop(L, 1);
}

static void store_element(walk *at) {
  lua_State *L = at->L;
  lk_operand value;
  if (!bind_test_operand(L, -1, "tensor", &value))
    reject(at, at->shape.ndim, "a number", bind_describe(L, -1));
  if (value.tensor && lk_tensor_numel(value.tensor) != 1)
    reject(at, at->shape.ndim, "a number", "a tensor (lk.stack joins tensors)");
  if (value.tensor) BIND_CALL(L, "tensor", lk_tensor_item(value.tensor, &value.number));
  if ((!at->is_dtype_chosen && lk_check_default_dtype(value.number, at->dtype) != LK_OK) ||
      lk_scalar_store(value.number, at->dtype, at->element) != LK_OK)
    bind_raise(L, "tensor", LK_ERROR_ARGUMENT);
  at->element += lk_dtype_size(at->dtype);
}

/* Consumes the value on top of the stack. It recurses no deeper than a tensor has dimensions. */
static void store(walk *at, int depth) {
  lua_State *L = at->L;
  if (depth == at->shape.ndim) {
    store_element(at);
  } else {
    lua_Integer size = at->shape.size[depth];
    if (!lua_istable(L, -1))
      reject(at, depth, "a table, like the first of its neighbours", bind_describe(L, -1));
    lua_Integer entries = bind_count_entries(L, -1);
    if (entries != size) {
      const char *expected =
          lua_pushfstring(L, "a list of length %I, to fit shape %s", size, LK_SHAPE_TEXT(&at->shape));
      reject(at, depth, expected,
             lua_pushfstring(L, "a table of %I entries (ragged rows, gaps or named fields)", entries));
    }
    for (at->path[depth] = 1; at->path[depth] <= size; at->path[depth]++) {
      lua_rawgeti(L, -1, at->path[depth]);
      store(at, depth + 1);
    }
  }
  lua_pop(L, 1);
}

static void check_listable(lua_State *L, const char *name, const lk_shape *shape) {
  int64_t entries = 1;
  for (int dim = 0; dim < shape->ndim && entries > 0; dim++) {
    if (shape->size[dim] > MOST_LISTED || (entries *= shape->size[dim]) > MOST_LISTED) {
      bind_error(L, name, "shape %s is too large for Lua tables: the limit is %d entries",
                 LK_SHAPE_TEXT(shape), MOST_LISTED);
    }
  }
}

static void copy_tensor(lua_State *L, lk_tensor *source, const lk_value *options, lk_tensor **out) {
  lk_dtype dtype = options[0].given ? options[0].dtype : lk_tensor_dtype(source);
  lk_device *device = options[1].given ? options[1].device : lk_tensor_device(source);
  lk_tensor **detached = bind_new_handle(L);
  BIND_CALL(L, "tensor", lk_detach(source, detached));
  BIND_CALL(L, "tensor", lk_tensor_new(lk_tensor_shape(source), dtype, device, out));
  BIND_CALL(L, "tensor", lk_assign(*out, LK_TENSOR(*detached)));
  lk_tensor_clear(detached);
}

static void convert_table(lua_State *L, const lk_value *options, lk_tensor **out) {
  walk at = {.L = L, .is_dtype_chosen = options[0].given};
  measure(&at);
  check_listable(L, "tensor", &at.shape);
  if (options[0].given) at.dtype = options[0].dtype;
  BIND_CALL(L, "tensor",
            lk_tensor_new(&at.shape, at.dtype, options[1].given ? options[1].device : lk_device_cpu(), out));
  char *elements = at.element =
      lua_newuserdatauv(L, (size_t)(lk_tensor_numel(*out) * lk_dtype_size(at.dtype)), 0);
  lua_pushvalue(L, 1);
  store(&at, 0);
  BIND_CALL(L, "tensor", lk_tensor_write(*out, elements));
}

int bind_tensor_from_table(lua_State *L) {
  if (lua_gettop(L) == 0) lua_pushnil(L);
  bind_call call = bind_begin_call(L);
  BIND_ARGUMENTS(L, "tensor", 2, "*, dtype? dtype, device? device, bool requires_grad = false");
  lk_tensor *source = bind_test_tensor(L, 1, "tensor"), **tensor = bind_new_handle(L);
  int result = lua_gettop(L);
  if (source)
    copy_tensor(L, source, in, tensor);
  else
    convert_table(L, in, tensor);
  BIND_CALL(L, "tensor", lk_tensor_set_requires_grad(*tensor, in[2].flag));
  bind_end_call(L, "tensor", &call, tensor, 1);
  lua_settop(L, result);
  return 1;
}

void bind_push_scalar(lua_State *L, lk_scalar value) {
  if (value.dtype == LK_FLOAT64)
    lua_pushnumber(L, value.as.real);
  else if (value.dtype == LK_INT64)
    lua_pushinteger(L, value.as.integer);
  else
    lua_pushboolean(L, value.as.integer != 0);
}

static void push_nested(walk *at, int depth) {
  if (depth == at->shape.ndim) {
    bind_push_scalar(at->L, lk_scalar_load(at->dtype, at->element));
    at->element += lk_dtype_size(at->dtype);
    return;
  }
  lua_createtable(at->L, (int)at->shape.size[depth], 0);
  for (lua_Integer i = 1; i <= at->shape.size[depth]; i++) {
    push_nested(at, depth + 1);
    lua_rawseti(at->L, -2, i);
  }
}

int bind_tensor_to_table(lua_State *L) {
  lk_tensor *tensor = bind_check_tensor(L, 1, "tolist");
  walk at = {.L = L, .shape = *lk_tensor_shape(tensor)};
  check_listable(L, "tolist", &at.shape);
  at.element = lua_newuserdatauv(L, (size_t)lk_tensor_numel(tensor) * sizeof(double), 0);
  at.dtype = lk_tensor_dtype(tensor);
  BIND_CALL(L, "tolist", BIND_LONG(lk_tensor_read(tensor, at.element)));
  push_nested(&at, 0);
  return 1;
}
