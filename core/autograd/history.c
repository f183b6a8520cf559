/* These functions say where a tensor came from. They call no other file of autograd/, so all may use them. */
#include "autograd/leaf.h"

bool lk_tensor_is_leaf(const lk_tensor *tensor) {
  return !tensor->history.node || lk_node_leaf(lk_tensor_node(tensor));
}

const char *lk_tensor_origin(const lk_tensor *tensor) {
  return lk_tensor_is_leaf(tensor) ? NULL : lk_tensor_node(tensor)->name;
}
