/* Reads and assigns x[i], x[ids] and x[{ ... }]. */
#include "bind/tensor/tensor.h"

#include "ops/advanced_index.h"
#include "tensor/claim.h"

#include <string.h>

static const char name[] = "index";

/* A selection is the view of x that the numbers and ranges leave, and the tensors of indices into that view.
 */
typedef struct selection {
  lk_tensor **view;
  int dim, shape_dim;                  /* that the next entry addresses, of the view and of x */
  lk_tensor *indices[2 * LK_MAX_DIMS]; /* as ops/advanced_index.h takes them */
  int count;                           /* of those */
  int tensors;                         /* how many of them are not NULL */
  lk_tensor *last; /* the last of those, and the dimension of the view that it addresses */
  int last_dim;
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

/* Lua cannot write PyTorch's `...` and `None` in an index, so these strings stand for them. */
static const char ellipsis[] = "...", newaxis[] = "newaxis";

static bool is_word(lua_State *L, int entry, const char *word) {
  return lua_type(L, entry) == LUA_TSTRING && strcmp(lua_tostring(L, entry), word) == 0;
}

/* Returns how many dimensions of x an entry addresses. An ellipsis is not counted. */
static int count_covered(lua_State *L, int entry) {
  const lk_tensor *index = bind_test_tensor(L, entry, name);
  if (index && lk_tensor_dtype(index) == LK_BOOL) return lk_tensor_shape(index)->ndim;
  return !is_word(L, entry, ellipsis) && !is_word(L, entry, newaxis);
}

/* Moves past an entry that takes `covered` dimensions of the view. `index` may be NULL. */
static void advance(lua_State *L, selection *chosen, lk_tensor *index, int covered) {
  if (chosen->count == LK_LENGTH(chosen->indices)) bind_error(L, name, "too many indices");
  chosen->indices[chosen->count++] = index;
  if (index) {
    chosen->tensors++;
    chosen->last = index;
    chosen->last_dim = chosen->dim;
  }
  chosen->dim += covered;
}

/* `spare` is the number of dimensions that no entry addresses, which an ellipsis takes. */
static void apply_entry(lua_State *L, int entry, selection *chosen, const lk_shape *shape, int spare) {
  lk_tensor *index = bind_test_tensor(L, entry, name);
  int covered = count_covered(L, entry);
  if (covered > 0 && chosen->shape_dim >= shape->ndim)
    bind_error(L, name, "too many indices for shape %s", LK_SHAPE_TEXT(shape));
  if (index) {
    advance(L, chosen, index, covered);
  } else if (lua_istable(L, entry)) {
    apply_range(L, entry, chosen->view, chosen->dim, shape, chosen->shape_dim);
    advance(L, chosen, NULL, 1);
  } else if (is_word(L, entry, ellipsis)) {
    for (; covered < spare; covered++) advance(L, chosen, NULL, 1);
  } else if (is_word(L, entry, newaxis)) {
    BIND_CALL(L, name, lk_unsqueeze(*chosen->view, chosen->dim, chosen->view));
    advance(L, chosen, NULL, 1);
  } else if (lua_type(L, entry) == LUA_TSTRING) {
    bind_error(L, name,
               "the only strings in an index are \"...\" and lk.newaxis, got %s; {} takes a whole dimension",
               bind_describe(L, entry));
  } else if (lua_isboolean(L, entry)) {
    bind_error(L, name, "the position must be an integer, got %s%s", bind_describe(L, entry),
               bind_equality_advice(L, entry));
  } else {
    int64_t position = 0;
    BIND_CALL(L, name,
              lk_shape_position(shape, chosen->shape_dim, bind_check_index(L, entry, name, "the position"),
                                &position));
    BIND_CALL(L, name, lk_select(*chosen->view, chosen->dim, position, chosen->view));
  }
  chosen->shape_dim += covered;
}

/* x and the key are the first two values. Pushes the view's handle, and then the entries, which must stay. */
static selection choose(lua_State *L) {
  lk_tensor *x = bind_peek_tensor(L, 1, name);
  lk_shape shape = *lk_tensor_shape(x);
  selection chosen = {.view = bind_new_handle(L)};
  *chosen.view = lk_tensor_retain(x);
  lua_Integer entries = lua_istable(L, 2) ? bind_count_entries(L, 2) : 1;
  if (entries > LK_LENGTH(chosen.indices))
    bind_error(L, name, "too many indices for shape %s", LK_SHAPE_TEXT(&shape));
  luaL_checkstack(L, (int)entries + LUA_MINSTACK, NULL);
  int first = lua_gettop(L) + 1, spare = shape.ndim, ellipses = 0;
  for (lua_Integer i = 1; i <= entries; i++) {
    if (lua_istable(L, 2))
      lua_rawgeti(L, 2, i);
    else
      lua_pushvalue(L, 2);
    if (lua_isnil(L, -1) && lua_istable(L, 2))
      bind_error(L, name, "entry %lld is nil; {} takes a whole dimension, and lk.newaxis adds one",
                 (long long)i);
    spare -= count_covered(L, -1);
    ellipses += is_word(L, -1, ellipsis);
  }
  if (ellipses > 1) bind_error(L, name, "an index can have only one \"...\"");
  for (int i = 0; i < entries; i++) apply_entry(L, first + i, &chosen, &shape, spare);
  return chosen;
}

static lk_status read_selection(selection *chosen) {
  LK_TRY(lk_claims_check_read(*chosen->view));
  if (chosen->tensors == 1) return lk_index(*chosen->view, chosen->last_dim, chosen->last, chosen->view);
  return lk_index_by(*chosen->view, &(lk_tensor_list){chosen->indices, chosen->count}, chosen->view);
}

static lk_status write_selection(selection *chosen, lk_operand value) {
  lk_tensor *view = *chosen->view;
  LK_TRY(lk_claims_check_write(view));
  if (chosen->tensors == 0) return lk_assign(view, value);
  if (chosen->tensors == 1) return lk_index_assign(view, chosen->last_dim, chosen->last, value);
  LK_AUTO lk_tensor *updated = NULL;
  LK_TRY(lk_index_put(view, &(lk_tensor_list){chosen->indices, chosen->count}, value, false, &updated));
  return lk_assign(view, LK_TENSOR(updated));
}

int bind_read_index(lua_State *L) {
  lua_settop(L, 2);
  bind_call call = bind_begin_call(L);
  selection chosen = choose(L);
  if (chosen.tensors > 0) BIND_CALL(L, name, read_selection(&chosen));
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
  BIND_CALL(L, name, write_selection(&chosen, value));
  lk_tensor_clear(chosen.view);
  bind_end_call(L, name, &call, NULL, 0);
  bind_note_change(L, 1, 3);
  return 0;
}
