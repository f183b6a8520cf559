/* The kernels are those of indexing. This adds a backward that touches only the rows that were used. */
#include "ops/embedding.h"

#include "autograd/differentiable.h"
#include "kernels/index.h"
#include "ops/arithmetic.h"
#include "ops/index.h"
#include "ops/view.h"
#include "tensor/copy.h"

static lk_kernel gather_kernel = {.name = "gather"}, scatter_add_kernel = {.name = "scatter_add"};

enum { NO_PADDING = -1 };

/* `ids` has the shape of `vectors`, but for a last size of 1. */
static lk_status visit_rows(lk_kernel *kernel, lk_tensor *vectors, lk_tensor *ids, lk_tensor *table) {
  if (vectors->numel == 0) return LK_OK;
  lk_layout layout = {{1, {lk_tensor_size(table, 1)}}, {table->layout.stride[1]}, table->layout.offset};
  LK_AUTO lk_tensor *first_row = NULL;
  LK_TRY(lk_tensor_alias(table, layout, &first_row));
  lk_index_arguments arguments = {.extent = lk_tensor_size(table, 0),
                                  .stride = table->layout.stride[0] * lk_dtype_size(table->dtype)};
  lk_loop_plan(&arguments.loop, vectors, (lk_operand[]){LK_TENSOR(ids), LK_TENSOR(first_row)}, 2);
  return lk_kernel_run(kernel, table->storage->device, lk_dtype_widened(table->dtype), &arguments);
}

/* Lends a table to add to: the weight's gradient itself or, as when an output layer shares the weight, the
 * sum that has arrived for it. Only a 16-bit weight needs a table of its own. */
static lk_status gradient_table(lk_node *node, const lk_tensor *grad, lk_tensor **into, lk_tensor **table) {
  bool accumulate = false;
  LK_TRY(lk_node_gradient_buffer(node, 0, grad->dtype, grad->storage->device, into, &accumulate));
  if (lk_tensor_is_exclusive(*into) && grad->dtype == node->outputs[0].dtype) {
    lk_tensor_clear(into);
    return lk_node_gradient_sum(node, 0, table);
  }
  *table = *into;
  return accumulate ? LK_OK : lk_tensor_fill(*table, lk_scalar_integer(0));
}

static lk_status embedding_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  int64_t padding = *(int64_t *)node->state;
  lk_tensor *ids = node->saved[0], *table = NULL;
  LK_AUTO lk_tensor *vectors = NULL;
  LK_TRY(lk_tensor_dense(grad[0], lk_dtype_widened(grad[0]->dtype), &vectors));
  if (padding != NO_PADDING) {
    LK_AUTO lk_tensor *is_padding = NULL;
    LK_TRY(LK_APPLY(eq, &is_padding, LK_TENSOR(ids), LK_INTEGER(padding)));
    LK_TRY(lk_where(is_padding, LK_INTEGER(0), LK_TENSOR(vectors), &vectors));
  }
  LK_TRY(gradient_table(node, vectors, &into[0], &table));
  return visit_rows(&scatter_add_kernel, vectors, ids, table);
}

static lk_status embedding_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  int64_t padding = *(int64_t *)node->state;
  const lk_shape *table = lk_node_input_shape(node, 0);
  lk_shape shape = {2, {node->saved[0]->numel, table->size[1]}};
  LK_AUTO lk_tensor *ids = NULL;
  LK_AUTO lk_tensor *vectors = NULL;
  LK_TRY(lk_reshape(node->saved[0], &(lk_shape){2, {shape.size[0], 1}}, &ids));
  LK_TRY(lk_reshape(grad[0], &shape, &vectors));
  if (padding != NO_PADDING) {
    LK_AUTO lk_tensor *is_padding = NULL;
    LK_TRY(LK_APPLY(eq, &is_padding, LK_TENSOR(ids), LK_INTEGER(padding)));
    LK_TRY(lk_where(is_padding, LK_INTEGER(0), LK_TENSOR(vectors), &vectors));
  }
  LK_TRY(lk_expand(ids, &shape, &ids));
  return lk_scatter_into_zeros(table, 0, ids, vectors, &into[0]);
}

lk_status lk_embedding(lk_tensor *ids, lk_tensor *weight, const int64_t *padding, lk_tensor **out) {
  static const lk_node_type type = {"embedding", sizeof(int64_t), .backward = embedding_backward,
                                    .differentiable_backward = embedding_differentiable};
  LK_REQUIRE(lk_dtype_category(ids->dtype) == 1, "the input must hold integer ids such as int64, got %s",
             lk_dtype_name(ids->dtype));
  LK_REQUIRE(lk_tensor_ndim(weight) == 2,
             "the weight must have shape [num_embeddings, embedding_dim], got %s",
             LK_SHAPE_TEXT(&weight->layout.shape));
  LK_TRY(lk_tensor_check_same_device(ids, weight));
  int64_t rows = lk_tensor_size(weight, 0);
  LK_REQUIRE(!padding || (*padding >= -rows && *padding < rows),
             "padding_idx is %lld, but the weight has %lld rows (ids count from 0)", (long long)*padding,
             (long long)rows);

  lk_shape shape = ids->layout.shape;
  LK_AUTO lk_tensor *wide = NULL;
  LK_AUTO lk_tensor *column = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_shape_insert(&shape, shape.ndim, 1));
  LK_TRY(lk_tensor_dense(ids, LK_INT64, &wide));
  LK_TRY(lk_tensor_reshaped(wide, &shape, &column));
  shape.size[shape.ndim - 1] = lk_tensor_size(weight, 1);
  LK_TRY(lk_tensor_new(&shape, weight->dtype, weight->storage->device, &y));
  LK_TRY(visit_rows(&gather_kernel, y, column, weight));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, &weight, 1, y, &node));
  if (node) {
    *(int64_t *)node->state = !padding ? NO_PADDING : *padding + (*padding < 0 ? rows : 0);
    LK_TRY(lk_node_save(node, 0, column));
  }
  return lk_tensor_move(&y, out);
}

LK_FUNCTIONAL_OP(embedding, "tensor input, tensor weight, integer? padding_idx -> tensor",
                 "The rows of weight that the ids in input name. The row padding_idx gets no gradient.") {
  return lk_embedding(in[0].tensor, in[1].tensor, in[2].given ? &in[2].integer : NULL, &out->tensor);
}
