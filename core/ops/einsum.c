/* einsum multiplies its operands two at a time, each pair as one batch of matrix products.
 *
 * A label names a dimension. It is a letter, or one of the places that the ellipsis stands for.
 * A term is a tensor with a label for each of its dimensions, and no label twice. */
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/reduce.h"
#include "ops/strided.h"
#include "ops/view.h"
#include "tensor/layout.h"

#include <math.h>
#include <string.h>

/* The ellipsis's places come first, and then the letters in the order that an implied result gives them. */
static const char letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
enum { FIRST_LETTER = LK_MAX_DIMS, LABELS = 64, MOST_OPERANDS = 32 };

typedef uint64_t label_set;

typedef struct term {
  lk_tensor *tensor;
  int count, label[LK_MAX_DIMS];
} term;

typedef struct equation {
  term terms[MOST_OPERANDS], result;
  int count;
  int64_t size[LABELS]; /* of each label, after broadcasting */
} equation;

static void release_equation(equation *all) {
  for (int i = 0; i < MOST_OPERANDS; i++) lk_tensor_release(all->terms[i].tensor);
}

static label_set only(int label) { return (label_set)1 << label; }

static label_set labels_of(const term *x) {
  label_set set = 0;
  for (int dim = 0; dim < x->count; dim++) set |= only(x->label[dim]);
  return set;
}

/* Returns -1 if the term lacks the label. */
static int dim_of(const term *x, int label) {
  for (int dim = 0; dim < x->count; dim++) {
    if (x->label[dim] == label) return dim;
  }
  return -1;
}

static void drop_label(term *x, int dim) {
  x->count--;
  memmove(x->label + dim, x->label + dim + 1, (size_t)(x->count - dim) * sizeof *x->label);
}

/* Parsing */

/* Reads the letters from `text` to `end`. `ellipsis` is how many of them come before one, or -1. */
static lk_status read_letters(const char *text, const char *end, term *out, int *ellipsis) {
  *ellipsis = -1;
  for (; text < end; text++) {
    const char *letter = strchr(letters, *text);
    if (*text == ' ') continue;
    if (letter) {
      LK_REQUIRE(out->count < LK_MAX_DIMS, "a tensor has at most %d dimensions", LK_MAX_DIMS);
      out->label[out->count++] = FIRST_LETTER + (int)(letter - letters);
      continue;
    }
    LK_REQUIRE(
        strncmp(text, "...", 3) == 0 && *ellipsis < 0,
        "cannot read the equation at \"%.40s\": a tensor's subscripts are letters and at most one \"...\"",
        text);
    *ellipsis = out->count;
    text += 2;
  }
  return LK_OK;
}

/* Ellipses broadcast, so their places are aligned at the end. */
static lk_status insert_ellipsis(term *x, int at, int places) {
  LK_REQUIRE(x->count + places <= LK_MAX_DIMS, "a tensor has at most %d dimensions", LK_MAX_DIMS);
  memmove(x->label + at + places, x->label + at, (size_t)(x->count - at) * sizeof *x->label);
  for (int i = 0; i < places; i++) x->label[at + i] = FIRST_LETTER - places + i;
  x->count += places;
  return LK_OK;
}

static lk_status read_operands(const char *text, const char *end, const lk_tensor_list *operands,
                               equation *all) {
  int64_t count = 1;
  for (const char *at = text; at < end; at++) count += *at == ',';
  LK_REQUIRE(count == operands->count, "the equation has subscripts for %lld tensors, but %lld were given",
             (long long)count, (long long)operands->count);
  LK_REQUIRE(count <= MOST_OPERANDS, "%lld tensors are too many; the limit is %d", (long long)count,
             MOST_OPERANDS);
  for (; all->count < count; all->count++) {
    term *x = &all->terms[all->count];
    const char *stop = LK_MIN(text + strcspn(text, ","), end);
    int ellipsis = 0;
    x->tensor = lk_tensor_retain(operands->items[all->count]);
    LK_TRY(read_letters(text, stop, x, &ellipsis));
    int places = lk_tensor_ndim(x->tensor) - x->count;
    LK_REQUIRE(ellipsis < 0 ? places == 0 : places >= 0,
               "the subscripts \"%.*s\" do not fit tensor %d, of shape %s", (int)LK_MIN(stop - text, 40),
               text, all->count + 1, LK_SHAPE_TEXT(&x->tensor->layout.shape));
    if (ellipsis >= 0) LK_TRY(insert_ellipsis(x, ellipsis, places));
    text = stop + 1;
  }
  return LK_OK;
}

/* `text` is NULL if the result is implied. It then has the ellipsis, and each letter that is used only once.
 */
static lk_status read_result(const char *text, equation *all) {
  label_set used = 0, repeated = 0;
  for (const term *x = all->terms; x < all->terms + all->count; x++) {
    for (int dim = 0; dim < x->count; dim++) {
      repeated |= used & only(x->label[dim]);
      used |= only(x->label[dim]);
    }
  }
  term *result = &all->result;
  int ellipsis = 0;
  if (text) LK_TRY(read_letters(text, text + strlen(text), result, &ellipsis));
  for (int label = FIRST_LETTER; !text && label < LABELS; label++) {
    if (!(used & ~repeated & only(label))) continue;
    LK_REQUIRE(result->count < LK_MAX_DIMS, "a tensor has at most %d dimensions", LK_MAX_DIMS);
    result->label[result->count++] = label;
  }
  for (int dim = 0; dim < result->count; dim++) {
    int label = result->label[dim];
    LK_REQUIRE(used & only(label), "the result's subscript %c belongs to no tensor",
               letters[label - FIRST_LETTER]);
    LK_REQUIRE(dim_of(result, label) == dim, "the result has the subscript %c twice",
               letters[label - FIRST_LETTER]);
  }
  return ellipsis < 0
             ? LK_OK
             : insert_ellipsis(result, ellipsis, __builtin_popcountll(used & (only(FIRST_LETTER) - 1)));
}

static lk_status check_sizes(equation *all) {
  for (int label = 0; label < LABELS; label++) all->size[label] = 1;
  for (int i = 0; i < all->count; i++) {
    const term *x = &all->terms[i];
    LK_TRY(lk_tensor_check_same_device(all->terms[0].tensor, x->tensor));
    for (int dim = 0; dim < x->count; dim++) {
      int label = x->label[dim];
      int64_t size = lk_tensor_size(x->tensor, dim), *known = &all->size[label];
      bool is_square = size == lk_tensor_size(x->tensor, dim_of(x, label));
      LK_REQUIRE(is_square && (size == *known || size == 1 || *known == 1),
                 "subscript %.*s has size %lld in tensor %d, of shape %s, but size %lld before that",
                 label < FIRST_LETTER ? 3 : 1, label < FIRST_LETTER ? "..." : letters + label - FIRST_LETTER,
                 (long long)size, i + 1, LK_SHAPE_TEXT(&x->tensor->layout.shape),
                 (long long)(is_square ? *known : lk_tensor_size(x->tensor, dim_of(x, label))));
      if (size != 1) *known = size;
    }
  }
  return LK_OK;
}

/* Computing */

/* Takes the diagonal of each label that is repeated, and drops the dimensions that are only broadcast. */
static lk_status simplify(const equation *all, term *x) {
  for (int dim = 0; dim < x->count; dim++) {
    int label = x->label[dim], first = dim_of(x, label);
    if (first < dim) {
      LK_TRY(lk_diagonal(x->tensor, 0, first, dim, &x->tensor));
      drop_label(x, dim);
      drop_label(x, first);
      x->label[x->count++] = label;
      dim = -1;
    } else if (lk_tensor_size(x->tensor, dim) != all->size[label]) {
      LK_TRY(lk_squeeze(x->tensor, &(lk_dims){1, {dim}}, &x->tensor));
      drop_label(x, dim--);
    }
  }
  return LK_OK;
}

static lk_status sum_away(term *x, label_set kept) {
  lk_dims dims = {0};
  for (int dim = x->count - 1; dim >= 0; dim--) {
    if (kept & only(x->label[dim])) continue;
    dims.dim[dims.count++] = dim;
    drop_label(x, dim);
  }
  return dims.count > 0 ? lk_sum(x->tensor, &dims, false, &x->tensor) : LK_OK;
}

/* Appends to `order` those labels of x that are in the set. Returns the product of their sizes. */
static int64_t append_labels(const equation *all, const term *x, label_set set, term *order) {
  int64_t size = 1;
  for (int dim = 0; dim < x->count; dim++) {
    if (!(set & only(x->label[dim]))) continue;
    order->label[order->count++] = x->label[dim];
    size *= all->size[x->label[dim]];
  }
  return size;
}

/* Gives x with its dimensions in another order. A label that it lacks gets size 1. */
static lk_status arrange(const term *x, const term *order, lk_tensor **out) {
  lk_dims dims = {0};
  lk_shape shape = {.ndim = order->count};
  for (int i = 0; i < order->count; i++) {
    int dim = dim_of(x, order->label[i]);
    shape.size[i] = dim < 0 ? 1 : lk_tensor_size(x->tensor, dim);
    if (dim >= 0) dims.dim[dims.count++] = dim;
  }
  LK_TRY(lk_permute(x->tensor, &dims, out));
  return dims.count == shape.ndim ? LK_OK : lk_reshape(*out, &shape, out);
}

/* Gives x as [batch, rows, columns]. The batch and the summed labels take their order from `left`. */
static lk_status as_matrices(const equation *all, const term *x, const term *left, const label_set groups[3],
                             lk_tensor **out) {
  term order = {0};
  lk_shape shape = {3, {0}};
  for (int i = 0; i < 3; i++)
    shape.size[i] = append_labels(all, groups[i] & labels_of(left) ? left : x, groups[i], &order);
  LK_TRY(arrange(x, &order, out));
  return lk_reshape(*out, &shape, out);
}

/* Replaces `a` with its product with `b`, summed over the labels that are not kept. */
static lk_status contract(const equation *all, term *a, term *b, label_set kept) {
  LK_TRY(sum_away(a, kept | labels_of(b)));
  LK_TRY(sum_away(b, kept | labels_of(a)));
  label_set shared = labels_of(a) & labels_of(b), batch = shared & kept, summed = shared & ~kept;
  label_set rows = labels_of(a) & ~shared, columns = labels_of(b) & ~shared;
  LK_REQUIRE(__builtin_popcountll(batch | rows | columns) <= LK_MAX_DIMS,
             "a partial product would have more than %d dimensions", LK_MAX_DIMS);
  term product = {0};
  append_labels(all, a, batch, &product);
  append_labels(all, a, rows, &product);
  append_labels(all, b, columns, &product);
  LK_AUTO lk_tensor *left = NULL;
  LK_AUTO lk_tensor *right = NULL;
  if (summed == 0) {
    LK_TRY(arrange(a, &product, &left));
    LK_TRY(arrange(b, &product, &right));
    LK_TRY(LK_APPLY(mul, &product.tensor, LK_TENSOR(left), LK_TENSOR(right)));
  } else {
    lk_shape shape = {.ndim = product.count};
    for (int dim = 0; dim < shape.ndim; dim++) shape.size[dim] = all->size[product.label[dim]];
    LK_TRY(as_matrices(all, a, a, (label_set[]){batch, rows, summed}, &left));
    LK_TRY(as_matrices(all, b, a, (label_set[]){batch, summed, columns}, &right));
    LK_TRY(lk_matmul(left, right, &left));
    LK_TRY(lk_reshape(left, &shape, &product.tensor));
  }
  lk_tensor_release(a->tensor);
  *a = product;
  return LK_OK;
}

/* Returns the labels that are still needed after two terms have been multiplied. */
static label_set needed_beyond(const equation *all, int first, int second) {
  label_set needed = labels_of(&all->result);
  for (int i = 0; i < all->count; i++) needed |= i == first || i == second ? 0 : labels_of(&all->terms[i]);
  return needed;
}

/* Multiplies the pair that gives the smallest product. Going from left to right could make an outer product
 * that dwarfs every operand. */
static lk_status contract_cheapest(equation *all) {
  int first = 0, second = 1;
  double least = INFINITY;
  for (int j = 1; j < all->count; j++) {
    for (int i = 0; i < j; i++) {
      label_set labels = (labels_of(&all->terms[i]) | labels_of(&all->terms[j])) & needed_beyond(all, i, j);
      double size = 1;
      for (int label = 0; label < LABELS; label++)
        size *= labels & only(label) ? (double)all->size[label] : 1;
      if (size < least) least = size, first = i, second = j;
    }
  }
  LK_TRY(contract(all, &all->terms[first], &all->terms[second], needed_beyond(all, first, second)));
  lk_tensor_clear(&all->terms[second].tensor);
  all->count--;
  memmove(all->terms + second, all->terms + second + 1, (size_t)(all->count - second) * sizeof *all->terms);
  all->terms[all->count].tensor = NULL;
  return LK_OK;
}

LK_OP(einsum, "string equation, tensors operands -> tensor",
      "Sums of products in Einstein's notation, as in lk.einsum(\"bij,bjk->bik\", a, b).") {
  __attribute__((cleanup(release_equation))) equation all = {0};
  const char *text = in[0].string, *arrow = strstr(text, "->");
  LK_TRY(read_operands(text, arrow ? arrow : text + strlen(text), &in[1].tensors, &all));
  LK_TRY(read_result(arrow ? arrow + 2 : NULL, &all));
  LK_TRY(check_sizes(&all));
  for (int i = 0; i < all.count; i++) LK_TRY(simplify(&all, &all.terms[i]));
  while (all.count > 1) LK_TRY(contract_cheapest(&all));
  LK_TRY(sum_away(all.terms, labels_of(&all.result)));
  return arrange(all.terms, &all.result, &out->tensor);
}
