/* Runs a backward with create_graph, and connects its anchors. The graph of the gradients leads into the
 * graph of the output, so a gradient must keep alive the output's callbacks, and any that hooks add. The
 * anchors of one object, the keeper, hold them all. */
#include "bind/tensor/create_graph.h"
#include "bind/interrupt.h"

#include "autograd/differentiable.h"

/* The registry has under this key the keeper of the innermost such backward that is running. */
static const char keeper_key;

/* Adds the anchors of one handle or list to those of another. */
static void inherit(lua_State *L, int heir, int source) {
  source = lua_absindex(L, source);
  bind_push_anchors(L, heir);
  bind_push_anchors(L, source);
  lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
  lua_pop(L, 1);
}

void bind_join_graph_backward(lua_State *L, int handle) {
  handle = lua_absindex(L, handle);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &keeper_key);
  inherit(L, handle, -1);
  inherit(L, -1, handle);
  lua_pop(L, 1);
}

/* A token is an empty tensor, to which the history of every `grad` from one backward holds a reference. */
static void drop_spent_tokens(lua_State *L, int anchors) {
  for (lua_pushnil(L); lua_next(L, anchors); lua_pop(L, 1)) {
    const bind_handle *token = bind_test_object(L, -2, &bind_tensor_class);
    if (!token || (token->tensor && token->tensor->references > 1)) continue;
    lua_pushvalue(L, -2);
    lua_pushnil(L);
    lua_rawset(L, anchors);
  }
}

/* A `grad` has no lasting handle, so the tensor that owns it must hold the keeper. Core cannot name the
 * handles of those tensors, so all the anchors in the graph get the keeper, under the token as a key. */
static void spread_keeper(lua_State *L, int keeper, int token) {
  int seen = lua_gettop(L) + 1, pending = seen + 1, anchors = seen + 2;
  lua_newtable(L);
  lua_newtable(L);
  bind_push_anchors(L, keeper);
  lua_rawseti(L, pending, 1);
  for (lua_Integer count = 1; count > 0; lua_settop(L, pending)) {
    lua_rawgeti(L, pending, count--);
    lua_pushvalue(L, anchors);
    if (lua_rawget(L, seen) != LUA_TNIL) continue;
    lua_pushvalue(L, anchors);
    lua_pushboolean(L, true);
    lua_rawset(L, seen);
    drop_spent_tokens(L, anchors);
    lua_pushvalue(L, token);
    lua_pushvalue(L, keeper);
    lua_rawset(L, anchors);
    for (lua_Integer i = 1; lua_rawgeti(L, anchors, i) == LUA_TTABLE; i++) lua_rawseti(L, pending, ++count);
  }
  lua_settop(L, seen - 1);
}

lk_status bind_backward_with_graph(lua_State *L, lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                                   const lk_tensor_list *inputs, lk_tensor_list *results) {
  const char *name = inputs ? "grad" : "backward";
  int keeper = lua_gettop(L) + 1;
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  lk_tensor_list *held = bind_new_list(L);
  for (int i = 1; i < keeper; i++) {
    if (bind_test_object(L, i, &bind_tensor_class)) inherit(L, keeper, i);
  }
  if (!inputs) {
    lk_tensor **token = bind_new_handle(L);
    BIND_CALL(L, name, lk_tensor_new(&(lk_shape){1, {0}}, LK_BOOL, lk_device_cpu(), token));
    BIND_CALL(L, name, lk_tensor_list_new(1, held));
    lk_tensor_share(*token, &held->items[0]);
    spread_keeper(L, keeper, keeper + 1);
    lua_settop(L, keeper);
  }
  bind_enter(L, name);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &keeper_key);
  lua_pushvalue(L, keeper);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &keeper_key);
  lk_status status =
      BIND_LONG(inputs ? lk_gradients_with_graph(output, gradient, retain_graph, inputs, results)
                       : lk_backward_with_graph(output, gradient, retain_graph, held->items[0]));
  lua_pushvalue(L, keeper + 1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &keeper_key);
  lk_tensor_list_clear(held);
  return status;
}
