/* A recorded write gives the base of the written tensor a new node, and raises the storage's `rewrites`.
 * Other tensors on that storage catch up when next used: a view derives its history from the base again, and
 * any other alias can only fail in backward. */
#include "autograd/in_place.h"

#include "autograd/leaf.h"
#include "autograd/segment.h"
#include "tensor/copy.h"
#include "tensor/format.h"
#include "tensor/reduce.h"

/* A region says where a view lies in its base, with offsets from the base's first element. */
typedef struct region {
  lk_layout base, view;
} region;

lk_tensor *lk_tensor_base(const lk_tensor *tensor) {
  lk_tensor *base = tensor->history.base;
  /* A relocated base has left its views behind. */
  return base && base->storage == tensor->storage ? base : NULL;
}

static bool is_outdated(const lk_tensor *tensor) {
  return tensor->history.rewrites != tensor->storage->rewrites && !tensor->history.untracked;
}

static region region_of(const lk_tensor *view, const lk_tensor *base) {
  region where = {base->layout, view->layout};
  where.view.offset -= where.base.offset;
  where.base.offset = 0;
  return where;
}

/* Makes zeros laid out as the base was, so that the view's strides find its region in them. */
static lk_status zeros_like_base(const region *where, const lk_tensor *grad, lk_tensor **out) {
  LK_AUTO lk_tensor *flat = NULL;
  lk_shape span = {1, {lk_layout_span(&where->base)}};
  LK_TRY(lk_tensor_zeros(&span, grad->dtype, grad->storage->device, &flat));
  return lk_tensor_alias(flat, where->base, out);
}

static const lk_node_type overwrite_type, view_type, spread_type;

/* These backwards are one another's transposes. Under create_graph each records the one that it has applied,
 * and otherwise this does nothing. */
static lk_status record_region(const lk_node_type *type, const region *where, lk_tensor *grad,
                               lk_tensor *result) {
  lk_node *node = NULL;
  if (!result || !grad->history.node) return LK_OK;
  LK_TRY(lk_node_record(type, (lk_tensor *[]){grad, NULL}, type == &overwrite_type ? 2 : 1, result, &node));
  if (node) *(region *)node->state = *where;
  return LK_OK;
}

static lk_status overwrite_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const region *where = node->state;
  LK_AUTO lk_tensor *written = NULL;
  LK_TRY(zeros_like_base(where, grad[0], &into[0]));
  into[0]->wants_channels_last = grad[0]->wants_channels_last;
  LK_TRY(lk_tensor_copy(into[0], grad[0]));
  LK_TRY(lk_tensor_alias(into[0], where->view, &written));
  if (lk_node_wants(node, 1))
    LK_TRY(lk_tensor_duplicate_as(written, written->dtype, written->storage->device,
                                  lk_tensor_keeps_channels_last(written), &into[1]));
  LK_TRY(lk_tensor_fill(written, lk_scalar_integer(0)));
  LK_TRY(record_region(&view_type, where, grad[0], into[1]));
  return record_region(&overwrite_type, where, grad[0], into[0]);
}

static lk_status view_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const region *where = node->state;
  lk_layout distinct = where->view;
  for (int dim = 0; dim < distinct.shape.ndim; dim++) {
    if (distinct.stride[dim] == 0) distinct.shape.size[dim] = LK_MIN(distinct.shape.size[dim], 1);
  }
  LK_AUTO lk_tensor *sum = NULL;
  LK_AUTO lk_tensor *viewed = NULL;
  LK_TRY(lk_tensor_sum_to(grad[0], &distinct.shape, &sum));
  LK_TRY(zeros_like_base(where, grad[0], &into[0]));
  LK_TRY(lk_tensor_alias(into[0], distinct, &viewed));
  LK_TRY(lk_tensor_copy(viewed, sum));
  return record_region(&spread_type, where, grad[0], into[0]);
}

/* This is the backward of view_backward. */
static lk_status spread_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const region *where = node->state;
  LK_TRY(zeros_like_base(where, grad[0], &into[0]));
  LK_TRY(lk_tensor_copy(into[0], grad[0]));
  LK_TRY(lk_tensor_alias(into[0], where->view, &into[0]));
  return record_region(&view_type, where, grad[0], into[0]);
}

static lk_status opaque_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)grad, (void)into;
  return LK_FAIL(LK_ERROR_AUTOGRAD,
                 "a tensor in this graph was modified in place by %s, which backward cannot follow; change a "
                 "clone, or a detached copy, instead",
                 *(const char **)node->state);
}

static const lk_node_type overwrite_type = {"copy_", sizeof(region), .backward = overwrite_backward,
                                            .differentiable_backward = overwrite_backward, .is_linear = true};
static const lk_node_type view_type = {"view", sizeof(region), .backward = view_backward,
                                       .differentiable_backward = view_backward, .is_linear = true};
static const lk_node_type spread_type = {"view", sizeof(region), .backward = spread_backward,
                                         .differentiable_backward = spread_backward};
static const lk_node_type opaque_type = {"in-place change", sizeof(const char *), .backward = opaque_backward,
                                         .differentiable_backward = opaque_backward};

/* A tensor that retains its gradient goes on doing so, and owns the new node's in place of the old one's. */
static void hand_over(lk_tensor *tensor, lk_node *node) {
  if (tensor->history.node)
    node->outputs[0].keeps_grad = lk_tensor_node(tensor)->outputs[tensor->history.output].keeps_grad;
  if (tensor->history.on_release) tensor->history.on_release(tensor);
  node->outputs[0].has_owner = tensor->history.on_release != NULL;
  lk_node_attach(node, 0, tensor);
}

static lk_status replace_node(lk_tensor *tensor, const lk_node_type *type, lk_tensor *const *inputs,
                              int count, void **state) {
  lk_node *node = NULL;
  LK_TRY(lk_node_new(type, inputs, count, 1, &node));
  hand_over(tensor, node);
  *state = node->state;
  lk_node_release(node);
  return LK_OK;
}

static lk_status catch_up(lk_tensor *tensor) {
  lk_tensor *base = lk_tensor_base(tensor);
  void *state = NULL;
  if (base && lk_tensor_requires_grad(base) && !lk_layout_repeats(&base->layout)) {
    LK_TRY(replace_node(tensor, &view_type, &base, 1, &state));
    *(region *)state = region_of(tensor, base);
  } else if (!lk_tensor_is_leaf(tensor)) {
    /* The edge to the old history makes lk_gradients run the node too, and fail, if an input lies beyond it.
     */
    lk_edge old = {lk_tensor_node(tensor), tensor->history.output};
    old.node->counted.references++;
    lk_status status = replace_node(tensor, &opaque_type, (lk_tensor *[]){NULL}, 1, &state);
    if (status != LK_OK) lk_node_release(old.node);
    LK_TRY(status);
    lk_tensor_node(tensor)->inputs[0] = old;
    *(const char **)state = tensor->storage->rewriter;
  }
  return LK_OK;
}

lk_status lk_tensor_edge(lk_tensor *tensor, lk_edge *out) {
  if (is_outdated(tensor)) LK_TRY(catch_up(tensor));
  *out = tensor->history.requires_grad ? (lk_edge){lk_tensor_node(tensor), tensor->history.output}
                                       : (lk_edge){0};
  return LK_OK;
}

bool lk_tensor_requires_grad(const lk_tensor *tensor) {
  if (tensor->history.requires_grad) return true;
  const lk_tensor *base = lk_tensor_base(tensor);
  return base && base->history.requires_grad && is_outdated(tensor);
}

lk_status lk_node_record_view(const lk_node_type *type, lk_tensor *input, lk_tensor *view, lk_node **node) {
  lk_tensor *base = lk_tensor_base(input);
  view->history.base = lk_tensor_retain(base ? base : input);
  view->history.untracked = !lk_grad_is_enabled() || (base && input->history.untracked);
  view->history.rewrites = view->storage->rewrites;
  return lk_node_record(type, &input, 1, view, node);
}

lk_status lk_in_place_check(lk_tensor *target, lk_tensor *const *sources, int count, bool *recorded) {
  LK_TRY(lk_tensor_check_writable(target));
  lk_tensor *base = lk_tensor_base(target) ? lk_tensor_base(target) : target;
  *recorded = lk_dtype_is_floating(target->dtype) && !base->history.is_gradient &&
              (lk_graph_needed(&base, 1) || lk_graph_needed(sources, count));
  if (!*recorded) return lk_segment_note_write(target, false);
  LK_REQUIRE(!(base->history.requires_grad && lk_tensor_is_leaf(base)),
             "%s leaf tensor that requires a gradient cannot be modified in place; do it inside lk.no_grad",
             base == target ? "a" : "a view of a");
  LK_REQUIRE(
      base == target || !target->history.untracked,
      "a view made inside lk.no_grad cannot be modified in place outside it; make the view outside too");
  LK_REQUIRE(!lk_layout_repeats(&base->layout),
             "a part of an expanded tensor cannot be modified in place; clone it first");
  return lk_segment_note_write(target, true);
}

static void note_rewrite(lk_tensor *base) {
  base->history.rewrites = ++base->storage->rewrites;
  base->storage->rewriter = "a write through another tensor that shares its memory";
}

static lk_status record_overwrite(lk_tensor *target, lk_tensor *source) {
  lk_tensor *base = lk_tensor_base(target) ? lk_tensor_base(target) : target;
  void *state = NULL;
  LK_TRY(replace_node(base, &overwrite_type, (lk_tensor *[]){base, source}, 2, &state));
  *(region *)state = region_of(target, base);
  note_rewrite(base);
  return LK_OK;
}

bool lk_in_place_is_recordable(const lk_tensor *target) {
  const lk_tensor *base = lk_tensor_base(target) ? lk_tensor_base(target) : target;
  return !lk_tensor_is_leaf(base) && (base == target || !target->history.untracked) &&
         !lk_layout_repeats(&base->layout) && !lk_layout_repeats(&target->layout);
}

lk_status lk_in_place_record(lk_tensor *target, lk_node *node) {
  if (!lk_tensor_base(target)) {
    hand_over(target, node);
    note_rewrite(target);
    return LK_OK;
  }
  LK_AUTO lk_tensor *written = NULL;
  LK_TRY(lk_tensor_alias(target, target->layout, &written));
  lk_node_attach(node, 0, written);
  return record_overwrite(target, written);
}

lk_status lk_in_place_assign(lk_tensor *target, lk_operand source) {
  bool recorded = false;
  LK_TRY(lk_in_place_check(target, &source.tensor, 1, &recorded));
  if (source.tensor) {
    const lk_shape *from = &source.tensor->layout.shape, *to = &target->layout.shape;
    LK_REQUIRE(lk_shape_expands_to(from, to), "cannot write shape %s into shape %s", LK_SHAPE_TEXT(from),
               LK_SHAPE_TEXT(to));
    LK_TRY(lk_tensor_copy(target, source.tensor));
  } else {
    LK_TRY(lk_tensor_fill(target, source.number));
  }
  target->storage->version++;
  return recorded ? record_overwrite(target, source.tensor) : LK_OK;
}

lk_status lk_in_place_stand_in(lk_tensor *value, lk_tensor **out) {
  const lk_tensor *base = lk_tensor_base(value) ? lk_tensor_base(value) : value;
  bool is_trainable = base->history.requires_grad && lk_tensor_is_leaf(base);
  return is_trainable ? lk_tensor_duplicate(value, value->dtype, value->storage->device, out)
                      : lk_tensor_alias(value, value->layout, out);
}

lk_status lk_tensor_spare_saved(lk_tensor *tensor) {
  if (tensor->storage->savers == 0 && !lk_layout_repeats(&tensor->layout)) return LK_OK;
  LK_AUTO lk_tensor *copy = NULL;
  LK_TRY(lk_tensor_duplicate(tensor, tensor->dtype, tensor->storage->device, &copy));
  lk_tensor_swap_data(tensor, copy);
  return LK_OK;
}

void lk_in_place_opaque(lk_tensor *target, const char *op) {
  target->storage->version++;
  const lk_tensor *base = lk_tensor_base(target);
  if (lk_tensor_is_leaf(base ? base : target) || !lk_grad_is_enabled()) return;
  target->storage->rewrites++;
  target->storage->rewriter = op;
}
