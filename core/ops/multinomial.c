#include "ops/multinomial.h"

#include "autograd/autograd.h"
#include "kernels/multinomial.h"
#include "ops/elementwise.h"
#include "ops/generator.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "ops/scan.h"
#include "ops/sort.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel pick_kernel = {.name = "pick"};
static const lk_dims last_dim = {1, {-1}};

static lk_status check_weights(lk_tensor *weights, int64_t distinct) {
  double least = 0, greatest = 0, fewest = 0;
  LK_TRY(lk_read_extreme(LK_MINIMUM, weights, &least));
  LK_TRY(lk_read_extreme(LK_MAXIMUM, weights, &greatest));
  LK_REQUIRE(!isnan(least), "the probabilities hold NaN");
  LK_REQUIRE(least >= 0, "probabilities cannot be negative, got %g; for logits, take softmax first", least);
  LK_REQUIRE(isfinite(greatest), "the probabilities hold inf");
  if (least > 0) return LK_OK;
  LK_AUTO lk_tensor *possible = NULL;
  LK_TRY(LK_APPLY(gt, &possible, LK_TENSOR(weights), LK_INTEGER(0)));
  LK_TRY(lk_sum(possible, &last_dim, false, &possible));
  LK_TRY(lk_read_extreme(LK_MINIMUM, possible, &fewest));
  LK_REQUIRE(fewest > 0, "a row of probabilities sums to 0");
  LK_REQUIRE(fewest >= (double)distinct,
             "cannot draw %lld samples without replacement from a row with %.0f probabilities above 0",
             (long long)distinct, fewest);
  return LK_OK;
}

/* Converts to float64 and makes each row's greatest weight 1, so that no sum or quotient overflows. */
static lk_status rescale(lk_tensor *weights, lk_tensor **out) {
  LK_AUTO lk_tensor *greatest = NULL;
  LK_TRY(lk_tensor_dense(weights, LK_FLOAT64, out));
  LK_TRY(lk_extreme_value(LK_MAXIMUM, *out, &last_dim, true, &greatest));
  return LK_APPLY(div, out, LK_TENSOR(*out), LK_TENSOR(greatest));
}

static lk_status uniform(const lk_shape *shape, lk_device *device, lk_tensor **out) {
  LK_TRY(lk_tensor_new(shape, LK_FLOAT64, device, out));
  return lk_fill_uniform(*out, 0, 1);
}

static lk_status draw_independently(lk_tensor *weights, const lk_shape *shape, lk_tensor **out) {
  lk_device *device = weights->storage->device;
  LK_AUTO lk_tensor *sums = NULL;
  LK_AUTO lk_tensor *draws = NULL;
  LK_AUTO lk_tensor *picks = NULL;
  LK_TRY(lk_cumsum(weights, -1, &sums));
  LK_TRY(uniform(shape, device, &draws));
  LK_TRY(lk_tensor_new(shape, LK_INT64, device, &picks));
  lk_pick_arguments arguments = {.rows = lk_shape_product(shape, 0, shape->ndim - 1),
                                 .columns = lk_tensor_size(weights, shape->ndim - 1),
                                 .count = shape->size[shape->ndim - 1],
                                 .sums = lk_tensor_data(sums),
                                 .draws = lk_tensor_data(draws),
                                 .picks = lk_tensor_data(picks)};
  LK_TRY(lk_kernel_run(&pick_kernel, device, LK_FLOAT64, &arguments));
  return lk_tensor_move(&picks, out);
}

/* Each position arrives after an exponential time with its weight as the rate. The order of arrival is that
 * of drawing without replacement. log(uniform) is minus such a time, so the least quotients come first. */
static lk_status race(lk_tensor *weights, int64_t count, lk_tensor **out) {
  LK_AUTO lk_tensor *keys = NULL;
  LK_TRY(uniform(&weights->layout.shape, weights->storage->device, &keys));
  LK_TRY(LK_APPLY(log, &keys, LK_TENSOR(keys)));
  LK_TRY(LK_APPLY(div, &keys, LK_TENSOR(weights), LK_TENSOR(keys)));
  return lk_argsort(keys, -1, false, &count, out);
}

lk_status lk_multinomial(lk_tensor *weights, int64_t count, bool replacement, lk_tensor **out) {
  LK_NO_GRAD();
  lk_shape shape = weights->layout.shape;
  LK_TRY(lk_tensor_check_floating(weights));
  LK_REQUIRE(shape.ndim == 1 || shape.ndim == 2,
             "the probabilities must be a vector or a matrix of rows, got shape %s", LK_SHAPE_TEXT(&shape));
  LK_REQUIRE(count > 0, "num_samples must be positive, got %lld", (long long)count);
  int64_t categories = shape.size[shape.ndim - 1], distinct = replacement ? 1 : count;
  LK_REQUIRE(categories >= distinct, "cannot draw %lld samples%s from %lld categories", (long long)count,
             replacement ? "" : " without replacement", (long long)categories);
  shape.size[shape.ndim - 1] = count;
  if (weights->numel == 0) return lk_tensor_new(&shape, LK_INT64, weights->storage->device, out);

  LK_AUTO lk_tensor *scaled = NULL;
  LK_TRY(check_weights(weights, distinct));
  LK_TRY(rescale(weights, &scaled));
  return distinct == 1 ? draw_independently(scaled, &shape, out) : race(scaled, count, out);
}

LK_OP(multinomial,
      "tensor probabilities, integer num_samples, bool replacement = false, *, " LK_GENERATOR_OPTION
      " -> tensor",
      "Indices, from 0, drawn from each row in proportion to its entries.") {
  return lk_multinomial(in[0].tensor, in[1].integer, in[2].flag, &out->tensor);
}
