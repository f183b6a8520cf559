/* These ops read or write the elements that a mask or an index picks, after broadcasting it with the tensor.
 */
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/index.h"
#include "ops/nonzero.h"
#include "ops/view.h"
#include "tensor/layout.h"

/* Gives the broadcast x as a vector, and the positions in it at which the mask holds. */
static lk_status flatten_masked(lk_tensor *x, lk_tensor *mask, lk_shape *shape, lk_tensor **flat,
                                lk_tensor **positions) {
  LK_REQUIRE(mask->dtype == LK_BOOL, "the mask must be a bool tensor, got %s", lk_dtype_name(mask->dtype));
  LK_TRY(lk_tensor_check_same_device(x, mask));
  LK_TRY(lk_shape_broadcast(&x->layout.shape, &mask->layout.shape, shape));
  LK_TRY(lk_expand(mask, shape, positions));
  LK_TRY(lk_flatten(*positions, 0, -1, positions));
  LK_TRY(lk_nonzero(*positions, positions));
  LK_TRY(lk_flatten(*positions, 0, -1, positions));
  LK_TRY(lk_expand(x, shape, flat));
  return lk_flatten(*flat, 0, -1, flat);
}

LK_OP(masked_select, "tensor x, tensor mask -> tensor", "A vector of the elements at which the mask holds.") {
  lk_shape shape;
  LK_AUTO lk_tensor *flat = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(flatten_masked(in[0].tensor, in[1].tensor, &shape, &flat, &positions));
  return lk_index_select(flat, 0, positions, &out->tensor);
}

LK_OP_AND_IN_PLACE(masked_scatter, "tensor x, tensor mask, tensor source -> tensor",
                   "x, with the first elements of source, in order, where the mask holds.") {
  lk_shape shape;
  LK_AUTO lk_tensor *flat = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_AUTO lk_tensor *source = NULL;
  LK_TRY(flatten_masked(in[0].tensor, in[1].tensor, &shape, &flat, &positions));
  LK_TRY(lk_flatten(in[2].tensor, 0, -1, &source));
  LK_REQUIRE(source->numel >= positions->numel, "the mask holds at %lld elements, but source has only %lld",
             (long long)positions->numel, (long long)source->numel);
  LK_TRY(lk_scatter(flat, 0, positions, LK_TENSOR(source), &flat));
  return lk_reshape(flat, &shape, &out->tensor);
}

/* Expands x to `shape` in every dimension but one. */
static lk_status expand_around(lk_tensor *x, int dim, lk_shape shape, lk_tensor **out) {
  if (shape.ndim > 0) shape.size[dim] = lk_tensor_size(x, dim);
  return lk_expand(x, &shape, out);
}

LK_OP(take_along_dim, "tensor x, tensor indices, index? dim -> tensor",
      "gather, with the other dimensions broadcast. Without dim, both tensors are flattened.") {
  LK_AUTO lk_tensor *x = lk_tensor_retain(in[0].tensor);
  LK_AUTO lk_tensor *indices = lk_tensor_retain(in[1].tensor);
  LK_TRY(lk_check_integers("indices", indices));
  if (!in[2].given) {
    LK_TRY(lk_flatten(x, 0, -1, &x));
    LK_TRY(lk_flatten(indices, 0, -1, &indices));
  }
  int dim = 0;
  lk_shape shape = x->layout.shape, others = indices->layout.shape;
  LK_REQUIRE(shape.ndim == others.ndim, "indices of shape %s need as many dimensions as shape %s",
             LK_SHAPE_TEXT(&others), LK_SHAPE_TEXT(&shape));
  LK_TRY(lk_shape_dim(&shape, in[2].given ? in[2].index : 0, &dim));
  int64_t size = shape.ndim > 0 ? shape.size[dim] : 1;
  shape.size[dim] = others.size[dim] = 1;
  LK_REQUIRE(lk_shape_broadcast(&shape, &others, &shape) == LK_OK,
             "shapes %s and %s do not broadcast outside dimension %d", LK_SHAPE_TEXT(&x->layout.shape),
             LK_SHAPE_TEXT(&indices->layout.shape), dim + 1);
  LK_AUTO lk_tensor *positions = NULL; /* Looking an index up among these resolves a negative one. */
  LK_TRY(lk_count_up(size, x, &positions));
  LK_TRY(lk_index(positions, 0, indices, &indices));
  LK_TRY(expand_around(x, dim, shape, &x));
  LK_TRY(expand_around(indices, dim, shape, &indices));
  return lk_gather(x, dim, indices, &out->tensor);
}
