/* Binds the fused kernels that nn.utils.clip_grad_norm_ uses. */
#include "bind/tensor/tensor.h"

#include "ops/clip.h"

static const char name[] = "clip_grad_norm_";

/* square_sum(tensors) returns nothing for a list that must be taken one tensor at a time. */
static int square_sum(lua_State *L) {
  lk_tensor_list *tensors = bind_check_list(L, 1, BIND_DENSE, name);
  bool is_taken = lk_clip_takes(tensors);
  lk_tensor **sum = bind_new_handle(L);
  if (is_taken) BIND_CALL(L, name, lk_square_sum(tensors, sum));
  lk_tensor_list_clear(tensors);
  if (is_taken) bind_finish_result(L, lua_gettop(L), 0);
  return is_taken;
}

/* scale_each(tensors, factor) multiplies each tensor in place. */
static int scale_each(lua_State *L) {
  lk_tensor *factor = bind_check_tensor(L, 2, name);
  lk_tensor_list *tensors = bind_check_list(L, 1, BIND_DENSE, name);
  BIND_CALL(L, name, lk_scale_each(tensors, factor));
  lk_tensor_list_clear(tensors);
  return 0;
}

void bind_open_clipping(lua_State *L) {
  static const luaL_Reg functions[] = {{"square_sum", square_sum}, {"scale_each", scale_each}, {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
