/* Gradients, and the scopes that steer them. */
#include "api/replicas.h"

#include "autograd/autograd.h"
#include "ops/autocast.h"
#include "tensor/claim.h"

bool lk_api_tensor_requires_grad(const lk_tensor *tensor) {
  LK_ENTER_OR(false);
  return tensor && lk_tensor_requires_grad(tensor);
}

lk_api_status lk_api_tensor_set_requires_grad(lk_tensor *tensor, bool required) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  return lk_tensor_set_requires_grad(tensor, required);
}

lk_tensor *lk_api_tensor_grad(const lk_tensor *tensor) {
  LK_ENTER_OR(NULL);
  return tensor ? lk_tensor_grad(tensor) : NULL;
}

lk_api_status lk_api_tensor_set_grad(lk_tensor *tensor, lk_tensor *grad) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  LK_TRY(lk_claims_check_read(grad));
  return lk_tensor_set_grad(tensor, grad);
}

lk_api_status lk_api_backward(lk_tensor *output, lk_tensor *gradient, bool retain_graph) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(output);
  LK_TRY(lk_claims_check_read(gradient));
  return lk_backward(output, gradient, retain_graph);
}

lk_api_status lk_api_gradients(lk_tensor *output, lk_tensor *gradient, bool retain_graph,
                               const lk_api_tensor_list *inputs, lk_api_tensor_list *out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(output);
  LK_REQUIRE_GIVEN(out);
  lk_tensor_list borrowed;
  LK_AUTO_LIST lk_tensor_list gradients = {0};
  LK_TRY(lk_import_list(inputs, "input", &borrowed));
  LK_TRY(lk_claims_check_read(gradient));
  LK_TRY(lk_gradients(output, gradient, retain_graph, &borrowed, &gradients));
  lk_export_list(&gradients, out);
  return LK_OK;
}

/* Scopes */

_Static_assert(sizeof(lk_scope) <= sizeof(lk_api_scope), "a public scope is room for an internal one");

static lk_status open_scope(lk_api_scope *room, const void *key, bool value) {
  lk_scope *scope = (lk_scope *)room;
  for (const lk_scope *open = lk_scope_innermost(); open; open = open->outer)
    LK_REQUIRE(open != scope, "this scope is already open");
  *scope = (lk_scope){key, value, NULL, lk_scope_innermost()};
  lk_scope_switch(scope);
  return LK_OK;
}

lk_api_status lk_api_scope_open_grad(lk_api_scope *scope, bool enabled) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(scope);
  return open_scope(scope, &lk_grad_scope_key, enabled);
}

lk_api_status lk_api_scope_open_autocast(lk_api_scope *scope, bool enabled) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(scope);
  return open_scope(scope, &lk_autocast_scope_key, enabled);
}

lk_api_status lk_api_scope_open_no_sync(lk_api_scope *scope, const lk_api_reducer *reducer) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(scope);
  LK_REQUIRE_GIVEN(reducer);
  return open_scope(scope, lk_reducer_scope_key(reducer->inner), true);
}

lk_api_status lk_api_scope_close(lk_api_scope *scope) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(scope);
  LK_REQUIRE(lk_scope_innermost() == (lk_scope *)scope, "only the innermost open scope can be closed");
  lk_scope_leave(lk_scope_innermost());
  return LK_OK;
}
