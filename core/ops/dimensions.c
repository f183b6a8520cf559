#include "ops/dimensions.h"

#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <string.h>

enum { MOST_PARTS = 1 << 24 };

lk_status lk_movedim(lk_tensor *x, const lk_dims *source, const lk_dims *destination, lk_tensor **out) {
  const lk_shape *shape = &x->layout.shape;
  LK_REQUIRE(source->count == destination->count, "source has %d dimensions, but destination has %d",
             source->count, destination->count);
  unsigned moved = 0, taken = 0;
  LK_TRY(lk_dims_resolve(source, shape, &moved));
  LK_TRY(lk_dims_resolve(destination, shape, &taken));
  lk_dims order = {.count = shape->ndim};
  for (int i = 0; i < source->count; i++) {
    int to = 0;
    LK_TRY(lk_shape_dim(shape, destination->dim[i], &to));
    order.dim[to] = source->dim[i];
  }
  for (int to = 0, from = 0; to < shape->ndim; to++) {
    if (taken >> to & 1U) continue;
    while (moved >> from & 1U) from++;
    order.dim[to] = from++;
  }
  return lk_permute(x, &order, out);
}

lk_status lk_unflatten(lk_tensor *x, int64_t dim, const lk_shape *sizes, lk_tensor **out) {
  lk_shape shape = x->layout.shape, parts = *sizes;
  int along = 0, inferred = 0;
  LK_TRY(lk_shape_real_dim(&shape, dim, &along));
  LK_REQUIRE(parts.ndim > 0, "the list of sizes is empty");
  while (inferred < parts.ndim && parts.size[inferred] != -1) inferred++;
  if (inferred < parts.ndim) parts.size[inferred] = 1;
  int64_t size = shape.size[along], known = 0;
  bool fits = lk_shape_count(&parts, &known) == LK_OK &&
              (inferred < parts.ndim ? known > 0 && size % known == 0 : known == size);
  LK_REQUIRE(fits, "sizes %s do not fit dimension %d of shape %s", LK_SHAPE_TEXT(sizes), along + 1,
             LK_SHAPE_TEXT(&shape));
  if (inferred < parts.ndim) parts.size[inferred] = size / known;
  lk_shape_remove(&shape, along);
  for (int i = 0; i < parts.ndim; i++) LK_TRY(lk_shape_insert(&shape, along + i, parts.size[i]));
  return lk_reshape(x, &shape, out);
}

LK_OP(movedim, "tensor x, dims source, dims destination -> tensor",
      "Moves some dimensions, and keeps the order of the rest.") {
  return lk_movedim(in[0].tensor, &in[1].dims, &in[2].dims, &out->tensor);
}

LK_OP(unflatten, "tensor x, index dim, shape sizes -> tensor",
      "Splits a dimension into several. One size may be -1.") {
  return lk_unflatten(in[0].tensor, in[1].index, &in[2].shape, &out->tensor);
}

LK_OP(ravel, "tensor x -> tensor", "The elements as a contiguous vector.") {
  LK_TRY(lk_contiguous(in[0].tensor, &out->tensor));
  return lk_flatten(out->tensor, 0, -1, &out->tensor);
}

LK_OP(meshgrid, "tensors tensors, *, string indexing = ij -> tensors",
      "Each vector, repeated over a grid of them all. With indexing = \"xy\", the first two dimensions are "
      "swapped.") {
  const lk_tensor_list *vectors = &in[0].tensors;
  bool swaps = strcmp(in[1].string, "xy") == 0;
  LK_REQUIRE(swaps || strcmp(in[1].string, "ij") == 0, "indexing must be \"ij\" or \"xy\", got \"%s\"",
             in[1].string);
  LK_REQUIRE(vectors->count > 0 && vectors->count <= LK_MAX_DIMS, "expected from 1 to %d tensors, got %lld",
             LK_MAX_DIMS, (long long)vectors->count);
  lk_shape grid = {.ndim = (int)vectors->count};
  for (int i = 0; i < grid.ndim; i++) {
    const lk_tensor *vector = vectors->items[i], *first = vectors->items[0];
    LK_REQUIRE(lk_tensor_ndim(vector) <= 1, "tensor %d must be a vector, got shape %s", i + 1,
               LK_SHAPE_TEXT(&vector->layout.shape));
    LK_REQUIRE(vector->dtype == first->dtype, "tensor %d is %s, but tensor 1 is %s", i + 1,
               lk_dtype_name(vector->dtype), lk_dtype_name(first->dtype));
    LK_TRY(lk_tensor_check_same_device(first, vector));
    grid.size[i] = vector->numel;
  }
  LK_TRY(lk_tensor_list_new(grid.ndim, &out->list));
  for (int i = 0; i < grid.ndim; i++) {
    lk_tensor **y = &out->list.items[i];
    lk_shape lone = grid;
    for (int dim = 0; dim < grid.ndim; dim++) lone.size[dim] = dim == i ? grid.size[i] : 1;
    LK_TRY(lk_reshape(vectors->items[i], &lone, y));
    LK_TRY(lk_expand(*y, &grid, y));
    if (swaps && grid.ndim > 1) LK_TRY(lk_transpose(*y, 0, 1, y));
  }
  return LK_OK;
}

/* A cut counts the positions before it, from the end if it is negative. */
static int64_t resolve_cut(int64_t cut, int64_t size) {
  return cut < 0 ? LK_MAX(cut + size, 0) : LK_MIN(cut, size);
}

static lk_status split_at(lk_tensor *x, int dim, lk_sizes cuts, lk_tensor_list *out) {
  int64_t size = lk_tensor_size(x, dim), count = cuts.is_list ? cuts.count + 1 : cuts.size[0];
  LK_REQUIRE(count >= 1 && count <= MOST_PARTS, "the number of parts must be from 1 to %d, got %lld",
             MOST_PARTS, (long long)count);
  LK_TRY(lk_tensor_list_new(count, out));
  for (int64_t i = 0, first = 0; i < count; i++) {
    int64_t end = !cuts.is_list    ? first + size / count + (i < size % count)
                  : i < cuts.count ? resolve_cut(cuts.size[i], size)
                                   : size;
    LK_TRY(lk_narrow(x, dim, first, LK_MAX(end - first, 0), &out->items[i]));
    first = end;
  }
  return LK_OK;
}

LK_OP(tensor_split, "tensor x, cuts|tensor indices_or_sections, index dim = 1 -> tensors",
      "That many parts of nearly equal size or, given a list, the parts that start at those positions.") {
  int dim = 0;
  LK_TRY(lk_shape_real_dim(&in[0].tensor->layout.shape, in[2].index, &dim));
  if (!in[1].is_tensor) return split_at(in[0].tensor, dim, in[1].sizes, &out->list);
  lk_tensor *cuts = in[1].tensor;
  LK_AUTO lk_tensor *host = NULL;
  LK_TRY(lk_check_integers("indices_or_sections", cuts));
  LK_REQUIRE(lk_tensor_ndim(cuts) <= 1, "indices_or_sections must be a scalar or a vector, got shape %s",
             LK_SHAPE_TEXT(&cuts->layout.shape));
  LK_TRY(lk_tensor_duplicate(cuts, LK_INT64, lk_device_cpu(), &host));
  return split_at(in[0].tensor, dim, (lk_sizes){lk_tensor_data(host), host->numel, lk_tensor_ndim(host) == 1},
                  &out->list);
}

static lk_status split_exactly(lk_tensor *x, int64_t dim, lk_sizes cuts, lk_tensor_list *out) {
  int along = 0;
  LK_TRY(lk_shape_real_dim(&x->layout.shape, dim, &along));
  LK_REQUIRE(cuts.is_list || cuts.size[0] < 1 || lk_tensor_size(x, along) % cuts.size[0] == 0,
             "dimension %d of shape %s cannot be cut into %lld equal parts; use tensor_split", along + 1,
             LK_SHAPE_TEXT(&x->layout.shape), (long long)cuts.size[0]);
  return split_at(x, along, cuts, out);
}

#define SPLITTING "tensor x, cuts indices_or_sections -> tensors"

LK_OP(hsplit, SPLITTING,
      "tensor_split along dimension 2, or along a vector. A number of parts must divide it.") {
  return split_exactly(in[0].tensor, lk_tensor_ndim(in[0].tensor) > 1, in[1].sizes, &out->list);
}

LK_OP(vsplit, SPLITTING, "hsplit, along dimension 1 of at least two.") {
  LK_REQUIRE(lk_tensor_ndim(in[0].tensor) >= 2, "expected at least 2 dimensions, got shape %s",
             LK_SHAPE_TEXT(&in[0].tensor->layout.shape));
  return split_exactly(in[0].tensor, 0, in[1].sizes, &out->list);
}

LK_OP(dsplit, SPLITTING, "hsplit, along dimension 3.") {
  return split_exactly(in[0].tensor, 2, in[1].sizes, &out->list);
}
