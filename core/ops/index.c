#include "ops/index.h"

#include "autograd/in_place.h"
#include "kernels/index.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "tensor/copy.h"

static lk_kernel gather_kernel = {.name = "gather"}, scatter_kernel = {.name = "scatter"},
                 scatter_add_kernel = {.name = "scatter_add"};

/* `values` and `index` have one shape, and as many dimensions as `table`. */
static lk_status run(lk_kernel *kernel, lk_tensor *values, lk_tensor *index, lk_tensor *table, int dim,
                     bool wraps) {
  if (values->numel == 0) return LK_OK;
  lk_layout origins = table->layout;
  origins.shape = values->layout.shape;
  origins.stride[dim] = 0;
  LK_AUTO lk_tensor *origin = NULL;
  LK_TRY(lk_tensor_alias(table, origins, &origin));
  lk_index_arguments arguments = {.extent = lk_tensor_ndim(table) ? lk_tensor_size(table, dim) : 1,
                                  .stride = table->layout.stride[dim] * lk_dtype_size(table->dtype),
                                  .wraps = wraps};
  lk_loop_plan(&arguments.loop, values, (lk_operand[]){LK_TENSOR(index), LK_TENSOR(origin)}, 2);
  return lk_kernel_run(kernel, table->storage->device, lk_dtype_widened(table->dtype), &arguments);
}

typedef struct index_state {
  lk_shape table;
  int dim;
} index_state;

static lk_status record(const lk_node_type *type, lk_tensor *const *inputs, int count, int dim,
                        lk_tensor *index, lk_tensor *result) {
  lk_node *node = NULL;
  LK_TRY(lk_node_record(type, inputs, count, result, &node));
  if (!node) return LK_OK;
  *(index_state *)node->state = (index_state){(inputs[0] ? inputs[0] : result)->layout.shape, dim};
  return lk_node_save(node, 0, index);
}

static const lk_node_type scatter_type, scatter_add_type;

lk_status lk_scatter_into_zeros(const lk_shape *shape, int dim, lk_tensor *index, lk_tensor *values,
                                lk_tensor **out) {
  LK_AUTO lk_tensor *wide = lk_tensor_retain(values);
  LK_AUTO lk_tensor *table = NULL;
  LK_TRY(lk_tensor_cast(&wide, lk_dtype_widened(values->dtype)));
  LK_TRY(lk_tensor_zeros(shape, wide->dtype, wide->storage->device, &table));
  LK_TRY(run(&scatter_add_kernel, wide, index, table, dim, true));
  LK_TRY(record(&scatter_add_type, (lk_tensor *[]){NULL, values}, 2, dim, index, table));
  return lk_tensor_move(&table, out);
}

static lk_status gather_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const index_state *state = node->state;
  return lk_scatter_into_zeros(&state->table, state->dim, node->saved[0], grad[0], &into[0]);
}

static lk_status gather(lk_tensor *x, int dim, lk_tensor *index, bool wraps, lk_tensor **out) {
  static const lk_node_type type = {"gather", sizeof(index_state), .backward = gather_backward,
                                    .differentiable_backward = gather_backward};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_new(&index->layout.shape, x->dtype, x->storage->device, &y));
  LK_TRY(run(&gather_kernel, y, index, x, dim, wraps));
  LK_TRY(record(&type, &x, 1, dim, index, y));
  return lk_tensor_move(&y, out);
}

static lk_status as_int64(lk_tensor *index, const lk_tensor *x, lk_tensor **out) {
  LK_REQUIRE(lk_dtype_category(index->dtype) == 1, "an index must be an integer tensor such as int64, got %s",
             lk_dtype_name(index->dtype));
  LK_TRY(lk_tensor_check_same_device(x, index));
  lk_tensor_share(index, out);
  return lk_tensor_cast(out, LK_INT64);
}

/* Repeats a list of positions along `dim` across the other dimensions of x. */
static lk_status spread(lk_tensor *positions, const lk_tensor *x, int dim, lk_tensor **out) {
  LK_AUTO lk_tensor *list = NULL;
  LK_TRY(lk_tensor_dense(positions, LK_INT64, &list));
  lk_layout layout = {.shape = x->layout.shape, .offset = list->layout.offset};
  layout.shape.size[dim] = list->numel;
  layout.stride[dim] = 1;
  return lk_tensor_alias(list, layout, out);
}

static lk_status check_fit(const lk_tensor *x, int along, const lk_tensor *index) {
  const lk_shape *table = &x->layout.shape, *shape = &index->layout.shape;
  bool fits = shape->ndim == table->ndim;
  for (int d = 0; fits && d < shape->ndim; d++) fits = d == along || shape->size[d] <= table->size[d];
  LK_REQUIRE(
      fits,
      "an index of shape %s does not fit shape %s: it needs as many dimensions, none larger but dimension %d",
      LK_SHAPE_TEXT(shape), LK_SHAPE_TEXT(table), along + 1);
  return LK_OK;
}

lk_status lk_gather(lk_tensor *x, int64_t dim, lk_tensor *index, lk_tensor **out) {
  int along = 0;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  LK_TRY(check_fit(x, along, index));
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(as_int64(index, x, &positions));
  return gather(x, along, positions, false, out);
}

lk_status lk_index_select(lk_tensor *x, int64_t dim, lk_tensor *index, lk_tensor **out) {
  int along = 0;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  LK_REQUIRE(lk_tensor_ndim(index) <= 1 && (lk_tensor_ndim(x) > 0 || index->numel == 1),
             "the index must be a vector, got shape %s for shape %s", LK_SHAPE_TEXT(&index->layout.shape),
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(as_int64(index, x, &positions));
  LK_TRY(spread(positions, x, along, &positions));
  return gather(x, along, positions, false, out);
}

/* A selection is x[index], brought to a list of positions along one dimension. */
typedef struct selection {
  lk_tensor *table;     /* x, with the dimensions under a mask joined */
  lk_tensor *positions; /* spread over the table */
  int dim;
  lk_shape shape; /* of x[index] */
} selection;

static void release_selection(selection *chosen) {
  lk_tensor_release(chosen->table);
  lk_tensor_release(chosen->positions);
}

static lk_status true_positions(lk_tensor *mask, lk_tensor **out) {
  LK_AUTO lk_tensor *host = NULL;
  LK_TRY(lk_tensor_duplicate(mask, LK_BOOL, lk_device_cpu(), &host));
  const uint8_t *flags = lk_tensor_data(host);
  lk_shape shape = {1, {0}};
  for (int64_t i = 0; i < host->numel; i++) shape.size[0] += flags[i] != 0;
  LK_TRY(lk_tensor_new(&shape, LK_INT64, lk_device_cpu(), out));
  int64_t *positions = lk_tensor_data(*out);
  for (int64_t i = 0; i < host->numel; i++) {
    if (flags[i]) *positions++ = i;
  }
  return LK_OK;
}

static lk_status apply_mask(lk_tensor *x, int64_t dim, lk_tensor *mask, selection *chosen) {
  const lk_shape *shape = &mask->layout.shape;
  if (shape->ndim == 0) { /* it keeps or drops the whole of x, along a new dimension */
    LK_TRY(lk_unsqueeze(x, dim, &chosen->table));
    LK_TRY(lk_shape_dim(&chosen->table->layout.shape, dim, &chosen->dim));
    return true_positions(mask, &chosen->positions);
  }
  LK_TRY(lk_shape_real_dim(&x->layout.shape, dim, &chosen->dim));
  bool fits = chosen->dim + shape->ndim <= lk_tensor_ndim(x);
  for (int d = 0; fits && d < shape->ndim; d++) fits = shape->size[d] == lk_tensor_size(x, chosen->dim + d);
  LK_REQUIRE(fits, "a mask of shape %s does not match shape %s from dimension %d", LK_SHAPE_TEXT(shape),
             LK_SHAPE_TEXT(&x->layout.shape), chosen->dim + 1);
  LK_TRY(lk_flatten(x, chosen->dim, chosen->dim + shape->ndim - 1, &chosen->table));
  return true_positions(mask, &chosen->positions);
}

static lk_status choose(lk_tensor *x, int64_t dim, lk_tensor *index, selection *chosen) {
  lk_tensor **positions = &chosen->positions;
  lk_tensor_share(x, &chosen->table);
  lk_tensor_share(index, positions);
  LK_TRY(index->dtype == LK_BOOL ? apply_mask(x, dim, index, chosen)
                                 : lk_shape_real_dim(&x->layout.shape, dim, &chosen->dim));
  if ((*positions)->storage->device == lk_device_cpu())
    LK_TRY(lk_to(*positions, (*positions)->dtype, x->storage->device, positions));
  LK_TRY(as_int64(*positions, x, positions));

  chosen->shape = chosen->table->layout.shape;
  lk_shape_remove(&chosen->shape, chosen->dim);
  for (int d = 0; d < lk_tensor_ndim(*positions); d++)
    LK_TRY(lk_shape_insert(&chosen->shape, chosen->dim + d, lk_tensor_size(*positions, d)));
  return spread(*positions, chosen->table, chosen->dim, positions);
}

lk_status lk_index(lk_tensor *x, int64_t dim, lk_tensor *index, lk_tensor **out) {
  __attribute__((cleanup(release_selection))) selection chosen = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(choose(x, dim, index, &chosen));
  LK_TRY(gather(chosen.table, chosen.dim, chosen.positions, true, &y));
  return lk_shape_equal(&y->layout.shape, &chosen.shape) ? lk_tensor_move(&y, out)
                                                         : lk_reshape(y, &chosen.shape, out);
}

static lk_status scatter_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  int dim = ((index_state *)node->state)->dim;
  lk_tensor *index = node->saved[0];
  LK_AUTO lk_tensor *zeros = NULL;
  LK_TRY(gather(grad[0], dim, index, true, &into[1]));
  LK_TRY(lk_tensor_duplicate(grad[0], grad[0]->dtype, grad[0]->storage->device, &into[0]));
  LK_TRY(lk_tensor_zeros(&index->layout.shape, grad[0]->dtype, grad[0]->storage->device, &zeros));
  LK_TRY(run(&scatter_kernel, zeros, index, into[0], dim, true));
  return record(&scatter_type, (lk_tensor *[]){grad[0], NULL}, 2, dim, index, into[0]);
}

static const lk_node_type scatter_type = {"scatter", sizeof(index_state), .backward = scatter_backward,
                                          .differentiable_backward = scatter_backward};

static lk_status scatter_add_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  lk_tensor_share(grad[0], &into[0]);
  if (!lk_node_wants(node, 1)) return LK_OK;
  return gather(grad[0], ((index_state *)node->state)->dim, node->saved[0], true, &into[1]);
}

static const lk_node_type scatter_add_type = {"scatter_add", sizeof(index_state),
                                              .backward = scatter_add_backward,
                                              .differentiable_backward = scatter_add_backward};

/* The table is updated in a copy, so that a bad index leaves x as it was. */
static lk_status scatter(lk_tensor *x, int dim, lk_tensor *index, lk_tensor *values, bool adds, bool wraps,
                         lk_tensor **out) {
  LK_AUTO lk_tensor *wide = lk_tensor_retain(values);
  LK_AUTO lk_tensor *y = NULL;
  if (adds) LK_TRY(lk_tensor_cast(&wide, lk_dtype_widened(x->dtype)));
  LK_TRY(lk_tensor_duplicate(x, wide->dtype, x->storage->device, &y));
  LK_TRY(run(adds ? &scatter_add_kernel : &scatter_kernel, wide, index, y, dim, wraps));
  LK_TRY(lk_tensor_cast(&y, x->dtype));
  LK_TRY(record(adds ? &scatter_add_type : &scatter_type, (lk_tensor *[]){x, values}, 2, dim, index, y));
  return lk_tensor_move(&y, out);
}

/* Gives the part of the source that the index covers. */
static lk_status values_for(const lk_tensor *x, const lk_shape *shape, lk_operand source, lk_tensor **out) {
  if (!source.tensor) return lk_full(shape, source.number, x->dtype, x->storage->device, out);
  const lk_shape *given = &source.tensor->layout.shape;
  LK_TRY(lk_tensor_check_same_device(x, source.tensor));
  LK_REQUIRE(source.tensor->dtype == x->dtype, "src is %s, but x is %s", lk_dtype_name(source.tensor->dtype),
             lk_dtype_name(x->dtype));
  bool covers = given->ndim == shape->ndim;
  for (int d = 0; covers && d < shape->ndim; d++) covers = given->size[d] >= shape->size[d];
  LK_REQUIRE(covers, "src has shape %s, which does not cover an index of shape %s", LK_SHAPE_TEXT(given),
             LK_SHAPE_TEXT(shape));
  lk_tensor_share(source.tensor, out);
  for (int d = 0; d < shape->ndim; d++) {
    if (given->size[d] > shape->size[d]) LK_TRY(lk_slice(*out, d, 0, shape->size[d], 1, out));
  }
  return LK_OK;
}

static lk_status check_and_scatter(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand source, bool adds,
                                   lk_tensor **out) {
  int along = 0;
  LK_AUTO lk_tensor *positions = NULL;
  LK_AUTO lk_tensor *values = NULL;
  LK_TRY(lk_shape_dim(&x->layout.shape, dim, &along));
  LK_TRY(check_fit(x, along, index));
  LK_TRY(as_int64(index, x, &positions));
  LK_TRY(values_for(x, &index->layout.shape, source, &values));
  return scatter(x, along, positions, values, adds, false, out);
}

lk_status lk_scatter(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand source, lk_tensor **out) {
  return check_and_scatter(x, dim, index, source, false, out);
}

lk_status lk_scatter_add(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand source, lk_tensor **out) {
  return check_and_scatter(x, dim, index, source, true, out);
}

lk_status lk_index_assign(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand value) {
  __attribute__((cleanup(release_selection))) selection chosen = {0};
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *updated = NULL;
  LK_TRY(choose(x, dim, index, &chosen));
  LK_TRY(lk_tensor_new(&chosen.shape, x->dtype, x->storage->device, &values));
  LK_TRY(lk_assign(values, value));
  LK_TRY(lk_reshape(values, &chosen.positions->layout.shape, &values));

  LK_TRY(scatter(chosen.table, chosen.dim, chosen.positions, values, false, true, &updated));
  LK_TRY(lk_reshape(updated, &x->layout.shape, &updated));
  return lk_assign(x, LK_TENSOR(updated));
}

LK_OP(gather, "tensor x, index dim, tensor index -> tensor",
      "For each entry of index, the element at that position along dim.") {
  return lk_gather(in[0].tensor, in[1].index, in[2].tensor, &out->tensor);
}

LK_OP(index_select, "tensor x, index dim, tensor index -> tensor",
      "The slices along dim that a vector of indices names.") {
  return lk_index_select(in[0].tensor, in[1].index, in[2].tensor, &out->tensor);
}

#define SCATTERING_OP(name, source, help, function)                                        \
  LK_OP(name, "tensor x, index dim, tensor index, " source " -> tensor", help) {           \
    return function(in[0].tensor, in[1].index, in[2].tensor, in[3].operand, &out->tensor); \
  }                                                                                        \
  LK_OP(name##_, "tensor x, index dim, tensor index, " source " -> tensor", help) {        \
    LK_TRY(call_##name(in, out));                                                          \
    LK_TRY(lk_assign(in[0].tensor, LK_TENSOR(out->tensor)));                               \
    return lk_tensor_share(in[0].tensor, &out->tensor);                                    \
  }

SCATTERING_OP(scatter, "operand src", "x, with each element of src put where index says along dim.",
              lk_scatter)
SCATTERING_OP(scatter_add, "tensor src", "x, with each element of src added where index says along dim.",
              lk_scatter_add)
