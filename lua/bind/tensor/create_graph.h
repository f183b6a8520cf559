#pragma once

#include "bind/tensor/tensor.h"

/* Runs a backward with create_graph, whose arguments are on the stack. It accumulates if `inputs` is NULL.
 * What it pushes must count among the arguments of the results. */
lk_status bind_backward_with_graph(lua_State *L, lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                                   const lk_tensor_list *inputs, lk_tensor_list *results);
/* Connects the anchors of a handle that a callback of such a backward takes or returns. */
void bind_join_graph_backward(lua_State *L, int handle);
