/* Reads and assigns x[i], x[ids] and x[{ ... }]. */
#include "bind/tensor/tensor.h"

#include "tensor/claim.h"

static const char name[] = "index";

/* A selection is the view of x that the numbers and ranges leave, and the tensor of indices if there is
 * one. */
typedef struct selection {
  lk_tensor **view;
  lk_tensor *index;
  int index_dim;
} selection;

/* Applies a range. {} selects everything, { i } one position, and { first, last [, step] } includes both
 * ends. */
static void apply_range(lua_State *L, int range, lk_tensor **view, int dim, const lk_shape *shape,
                        int shape_dim) {
  lua_Integer entries = bind_count_entries(L, range);
  if (entries > 3)
    bind_error(L, name, "a range is {}, { first, last } or { first, last, step }, got %lld entries",
               (long long)entries);
  if (entries == 0) return;
  int64_t size = shape->size[shape_dim], ends[2], step = 1, last = 0;
  for (int i = 0; i < 2; i++) {
    lua_rawgeti(L, range, entries == 1 ? 1 : i + 1);
    ends[i] = bind_check_index(L, -1, name, "an end of the range");
    lua_pop(L, 1);
  }
  lua_rawgeti(L, range, 3);
  if (entries == 3 && (!bind_test_integer(L, -1, &step) || step < 1)) {
    bind_error(L, name, "the step must be a positive integer, got %s", bind_describe(L, -1));
  }
  lua_pop(L, 1);
  if (size == 0 && ends[0] == 0 && ends[1] == -1) return;
  int64_t first = ends[0]; /* An empty range may start just past the end. */
  if (first != size) BIND_CALL(L, name, lk_shape_position(shape, shape_dim, ends[0], &first));
  BIND_CALL(L, name, lk_shape_position(shape, shape_dim, ends[1], &last));
  if (last < first - 1)
    bind_error(L, name, "the range from %lld to %lld runs backwards", lk_ordinal(ends[0]),
               lk_ordinal(ends[1]));
  BIND_CALL(L, name, lk_slice(*view, dim, first, last < first ? 0 : (last - first) / step + 1, step, view));
}

/* Applies the entry on top of the stack. It addresses x from dimension `shape_dim`, which is `dim` of the
 * view. Both counters are advanced past it. */
static void apply_entry(lua_State *L, selection *chosen, const lk_shape *shape, int *shape_dim, int *dim) {
  int entry = lua_gettop(L);
  lk_tensor *index = bind_test_tensor(L, entry, name);
  int covered = index && lk_tensor_dtype(index) == LK_BOOL ? lk_tensor_shape(index)->ndim : 1;
  if (covered > 0 && *shape_dim >= shape->ndim)
    bind_error(L, name, "too many indices for shape %s", LK_SHAPE_TEXT(shape));
  if (index) {
    if (chosen->index) bind_error(L, name, "only one index can be a tensor; use gather to pair positions");
    chosen->index = index;
    chosen->index_dim = *dim;
  } else if (lua_istable(L, entry)) {
    apply_range(L, entry, chosen->view, *dim, shape, *shape_dim);
  } else if (lua_isboolean(L, entry)) {
    bind_error(L, name, "the position must be an integer, got %s%s", bind_describe(L, entry),
               bind_equality_advice(L, entry));
  } else {
    int64_t position = 0;
    BIND_CALL(
        L, name,
        lk_shape_position(shape, *shape_dim, bind_check_index(L, entry, name, "the position"), &position));
    BIND_CALL(L, name, lk_select(*chosen->view, *dim, position, chosen->view));
    --*dim;
  }
  *dim += covered;
  *shape_dim += covered;
}

/* x and the key are the first two values. Pushes the view's handle, and then the entries, which must stay. */
static selection choose(lua_State *L) {
  lk_tensor *x = bind_peek_tensor(L, 1, name);
  lk_shape shape = *lk_tensor_shape(x);
  luaL_checkstack(L, LK_MAX_DIMS + LUA_MINSTACK, NULL);
  selection chosen = {.view = bind_new_handle(L)};
  *chosen.view = lk_tensor_retain(x);
  lua_Integer entries = lua_istable(L, 2) ? bind_count_entries(L, 2) : 1;
  int shape_dim = 0, dim = 0;
  for (lua_Integer i = 1; i <= entries; i++) {
    if (lua_istable(L, 2))
      lua_rawgeti(L, 2, i);
    else
      lua_pushvalue(L, 2);
    apply_entry(L, &chosen, &shape, &shape_dim, &dim);
  }
  return chosen;
}

int bind_read_index(lua_State *L) {
  lua_settop(L, 2);
  bind_call call = bind_begin_call(L);
  selection chosen = choose(L);
  if (chosen.index) {
    BIND_CALL(L, name, lk_claims_check_read(*chosen.view));
    BIND_CALL(L, name, lk_index(*chosen.view, chosen.index_dim, chosen.index, chosen.view));
  }
  bind_end_call(L, name, &call, chosen.view, 1);
  lua_settop(L, 3);
  bind_finish_result(L, 3, 1);
  return 1;
}

int bind_write_index(lua_State *L) {
  lua_settop(L, 3);
  lk_operand value;
  if (!bind_test_operand(L, 3, name, &value)) {
    bind_error(L, name, "the value must be a tensor or a number, got %s", bind_describe(L, 3));
  }
  bind_call call = bind_begin_call(L);
  selection chosen = choose(L);
  BIND_CALL(L, name, lk_claims_check_write(*chosen.view));
  BIND_CALL(L, name,
            chosen.index ? lk_index_assign(*chosen.view, chosen.index_dim, chosen.index, value)
                         : lk_assign(*chosen.view, value));
  lk_tensor_clear(chosen.view);
  bind_end_call(L, name, &call, NULL, 0);
  bind_note_change(L, 1, 3);
  return 0;
}
