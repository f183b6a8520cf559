#include "ops/batch_norm.h"

#include "autograd/differentiable.h"
#include "autograd/in_place.h"
#include "ops/channel.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/join.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "tensor/claim.h"
#include "tensor/copy.h"
#include "tensor/format.h"

static lk_kernel factors_kernel = {.name = "batch_norm_factors"};

enum { INPUT, SUMMARIES, WEIGHT, BIAS, GRAD_CARRIER, SCALE_CARRIER, INPUTS };
enum { SAVED_INPUT, SAVED_SUMMARIES, SAVED_FACTORS };

typedef struct norm_state {
  double eps;
  bool channels_last;
} norm_state;

static lk_vector vector_of(const lk_tensor *x) {
  return x ? (lk_vector){lk_tensor_data(x), x->dtype} : (lk_vector){0};
}

static lk_summaries summaries_of(const lk_tensor *x) {
  return x ? (lk_summaries){lk_tensor_data(x), lk_tensor_size(x, 0)} : (lk_summaries){0};
}

static const double *factor_row(const lk_tensor *factors, int row) {
  return (const double *)lk_tensor_data(factors) + row * lk_tensor_size(factors, 1);
}

/* Backward */

/* Where it can be, a parameter's gradient is written where it will stay. */
static lk_status find_buffer(lk_node *node, int input, lk_tensor **into, lk_vector *vector, bool *adds) {
  if (!lk_node_wants(node, input)) return LK_OK;
  const lk_output *parameter = &node->inputs[input].node->outputs[node->inputs[input].output];
  LK_TRY(lk_node_gradient_buffer(node, input, parameter->dtype, parameter->device, &into[input], adds));
  *vector = vector_of(into[input]);
  return LK_OK;
}

static lk_status vector_gradients(lk_node *node, lk_tensor *g, lk_tensor **into) {
  bool channels_last = ((const norm_state *)node->state)->channels_last;
  const lk_tensor *factors = node->saved[SAVED_FACTORS];
  lk_batch_norm_gradients gradients = {.factors = lk_tensor_data(factors)};
  LK_AUTO lk_tensor *x = NULL;
  LK_TRY(lk_channel_prepare(node->saved[SAVED_INPUT], channels_last, &x));
  if (lk_node_wants(node, SUMMARIES)) {
    LK_TRY(lk_tensor_new_like(node->saved[SAVED_SUMMARIES], &into[SUMMARIES]));
    gradients.summaries = summaries_of(node->saved[SAVED_SUMMARIES]);
    gradients.of_summaries = lk_tensor_data(into[SUMMARIES]);
  }
  LK_TRY(find_buffer(node, WEIGHT, into, &gradients.of_weight, &gradients.adds_to_weight));
  LK_TRY(find_buffer(node, BIAS, into, &gradients.of_bias, &gradients.adds_to_bias));
  return lk_channel_run_sums(x, channels_last,
                             (lk_channel_sums_arguments){.of_gradient = true,
                                                         .grad = lk_tensor_data(g),
                                                         .centre = factor_row(factors, LK_FACTOR_MEAN),
                                                         .gradients = gradients});
}

static lk_status norm_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  bool channels_last = ((const norm_state *)node->state)->channels_last;
  LK_AUTO lk_tensor *g = NULL;
  LK_TRY(lk_channel_prepare(grad[0], channels_last, &g));
  if (lk_node_wants(node, SUMMARIES) || lk_node_wants(node, WEIGHT) || lk_node_wants(node, BIAS))
    LK_TRY(vector_gradients(node, g, into));
  if (lk_node_wants(node, GRAD_CARRIER)) {
    LK_TRY(lk_tensor_share(g->dtype == grad[0]->dtype ? g : grad[0], &into[GRAD_CARRIER]));
    return lk_channel_row(node->saved[SAVED_FACTORS], LK_FACTOR_SCALE, &into[SCALE_CARRIER]);
  }
  if (!lk_node_wants(node, INPUT)) return LK_OK;
  return lk_channel_scale_gradient(node, &g, channels_last,
                                   factor_row(node->saved[SAVED_FACTORS], LK_FACTOR_SCALE), &into[INPUT]);
}

/* The differentiable backward repeats kernels/batch_norm.h in recorded ops. */

typedef struct statistics {
  lk_tensor *mean, *inverse; /* [channels] */
  lk_tensor *shares,
      *apart; /* [parts, channels]: each part's share of the count, and its mean less the whole's */
} statistics;

static void clear_statistics(statistics *s) {
  lk_tensor_release(s->mean);
  lk_tensor_release(s->inverse);
  lk_tensor_release(s->shares);
  lk_tensor_release(s->apart);
}

static lk_status sum_of_parts(lk_tensor *shares, lk_tensor *values, lk_tensor **out) {
  LK_TRY(LK_APPLY(mul, out, LK_TENSOR(shares), LK_TENSOR(values)));
  return lk_sum(*out, &(lk_dims){1, {0}}, false, out);
}

static lk_status record_statistics(const lk_node *node, statistics *s) {
  if (!node->saved[SAVED_SUMMARIES]) {
    LK_TRY(lk_channel_row(node->saved[SAVED_FACTORS], LK_FACTOR_MEAN, &s->mean));
    return lk_channel_row(node->saved[SAVED_FACTORS], LK_FACTOR_INVERSE, &s->inverse);
  }
  LK_AUTO lk_tensor *summaries = NULL;
  LK_AUTO lk_tensor *row = NULL;
  LK_AUTO lk_tensor *spread = NULL;
  LK_TRY(lk_select(node->saved[SAVED_SUMMARIES], 1, LK_SUMMARY_COUNT, &row));
  LK_TRY(lk_sum(row, &(lk_dims){1, {0}}, false, &s->shares));
  LK_TRY(LK_APPLY(clamp_min, &s->shares, LK_TENSOR(s->shares), LK_REAL(1)));
  LK_TRY(LK_APPLY(div, &s->shares, LK_TENSOR(row), LK_TENSOR(s->shares)));
  LK_TRY(lk_node_input(node, SUMMARIES, node->saved[SAVED_SUMMARIES], &summaries));
  LK_TRY(lk_select(summaries, 1, LK_SUMMARY_MEAN, &row));
  LK_TRY(sum_of_parts(s->shares, row, &s->mean));
  LK_TRY(LK_APPLY(sub, &s->apart, LK_TENSOR(row), LK_TENSOR(s->mean)));
  LK_TRY(LK_APPLY(square, &spread, LK_TENSOR(s->apart)));
  LK_TRY(lk_select(summaries, 1, LK_SUMMARY_VARIANCE, &row));
  LK_TRY(LK_APPLY(add, &spread, LK_TENSOR(spread), LK_TENSOR(row)));
  LK_TRY(sum_of_parts(s->shares, spread, &spread));
  LK_TRY(LK_APPLY(add, &spread, LK_TENSOR(spread), LK_REAL(((const norm_state *)node->state)->eps)));
  return LK_APPLY(rsqrt, &s->inverse, LK_TENSOR(spread));
}

static lk_status record_summaries_gradient(const statistics *s, lk_tensor *scale, lk_tensor *of_weight,
                                           lk_tensor *of_bias, lk_tensor **out) {
  LK_AUTO_LIST lk_tensor_list rows = {0};
  LK_AUTO lk_tensor *pull = NULL;
  LK_AUTO lk_tensor *slope = NULL;
  LK_TRY(lk_tensor_list_new(LK_SUMMARY_ROWS, &rows));
  lk_tensor **of_mean = &rows.items[LK_SUMMARY_MEAN], **of_variance = &rows.items[LK_SUMMARY_VARIANCE];
  LK_TRY(LK_APPLY(mul, &pull, LK_TENSOR(s->shares), LK_TENSOR(scale)));
  LK_TRY(LK_APPLY(neg, &pull, LK_TENSOR(pull)));
  LK_TRY(LK_APPLY(mul, &slope, LK_TENSOR(of_weight), LK_TENSOR(s->inverse)));
  LK_TRY(LK_APPLY(mul, of_mean, LK_TENSOR(slope), LK_TENSOR(s->apart)));
  LK_TRY(LK_APPLY(add, of_mean, LK_TENSOR(*of_mean), LK_TENSOR(of_bias)));
  LK_TRY(LK_APPLY(mul, of_mean, LK_TENSOR(*of_mean), LK_TENSOR(pull)));
  LK_TRY(LK_APPLY(mul, of_variance, LK_TENSOR(slope), LK_TENSOR(pull)));
  LK_TRY(LK_APPLY(div, of_variance, LK_TENSOR(*of_variance), LK_REAL(2)));
  LK_TRY(
      lk_tensor_zeros(&pull->layout.shape, LK_FLOAT64, pull->storage->device, &rows.items[LK_SUMMARY_COUNT]));
  return lk_stack(&rows, 1, out);
}

static lk_status norm_differentiable_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  __attribute__((cleanup(clear_statistics))) statistics s = {0};
  LK_AUTO lk_tensor *scale = NULL;
  LK_AUTO lk_tensor *x = NULL;
  LK_TRY(record_statistics(node, &s));
  LK_TRY(lk_channel_row(node->saved[SAVED_FACTORS], LK_FACTOR_WEIGHT, &scale));
  LK_TRY(lk_node_input(node, WEIGHT, scale, &scale));
  LK_TRY(LK_APPLY(mul, &scale, LK_TENSOR(scale), LK_TENSOR(s.inverse)));
  if (lk_node_wants(node, INPUT)) LK_TRY(lk_channel_affine(grad[0], NULL, scale, NULL, &into[INPUT]));
  if (!lk_node_wants(node, SUMMARIES) && !lk_node_wants(node, WEIGHT) && !lk_node_wants(node, BIAS))
    return LK_OK;
  LK_TRY(lk_node_input(node, INPUT, node->saved[SAVED_INPUT], &x));
  LK_TRY(lk_channel_record_sums(x, s.mean, grad[0], &into[BIAS], &into[WEIGHT]));
  LK_TRY(LK_APPLY(mul, &into[WEIGHT], LK_TENSOR(into[WEIGHT]), LK_TENSOR(s.inverse)));
  if (!lk_node_wants(node, SUMMARIES)) return LK_OK;
  return record_summaries_gradient(&s, scale, into[WEIGHT], into[BIAS], &into[SUMMARIES]);
}

/* Forward */

/* These number the tensors that the factors are found from. Training writes the first three. */
enum { RUNNING_MEAN, RUNNING_VAR, BATCHES, WRITTEN, GIVEN_WEIGHT = WRITTEN, GIVEN_BIAS, GIVEN };

static lk_status check_vector(const lk_tensor *x, const char *name, const lk_tensor *vector) {
  if (!vector) return LK_OK;
  LK_REQUIRE(lk_tensor_ndim(vector) == 1 && vector->numel == lk_tensor_size(x, 1),
             "an input of shape %s has %lld channels, but %s has shape %s", LK_SHAPE_TEXT(&x->layout.shape),
             (long long)lk_tensor_size(x, 1), name, LK_SHAPE_TEXT(&vector->layout.shape));
  LK_REQUIRE(vector->storage->device == x->storage->device,
             "tensors are on different devices: the input on %s and %s on %s", x->storage->device->name, name,
             vector->storage->device->name);
  LK_REQUIRE(vector->dtype == x->dtype || vector->dtype == lk_dtype_widened(x->dtype),
             "the input is %s, but %s is %s; convert one with :to", lk_dtype_name(x->dtype), name,
             lk_dtype_name(vector->dtype));
  return LK_OK;
}

static bool is_scalar_beside(const lk_tensor *x, const lk_tensor *scalar, lk_dtype dtype) {
  return !scalar ||
         (scalar->numel == 1 && scalar->dtype == dtype && scalar->storage->device == x->storage->device);
}

lk_status lk_batch_norm_check(const lk_tensor *x, const lk_batch_norm_options *options) {
  LK_TRY(lk_channel_check_input(x));
  LK_TRY(check_vector(x, "running_mean", options->running_mean));
  LK_TRY(check_vector(x, "running_var", options->running_var));
  LK_TRY(check_vector(x, "weight", options->weight));
  LK_TRY(check_vector(x, "bias", options->bias));
  LK_REQUIRE(!options->running_mean == !options->running_var,
             "give both running_mean and running_var, or neither");
  LK_REQUIRE(options->training || options->running_mean,
             "running_mean and running_var are needed unless training = true");
  LK_REQUIRE(is_scalar_beside(x, options->batches, LK_INT64) &&
                 is_scalar_beside(x, options->momentum.tensor, LK_FLOAT64),
             "num_batches_tracked must be one int64 on %s, where the input is", x->storage->device->name);
  const lk_tensor *all = options->summaries;
  LK_REQUIRE(!all || (lk_tensor_ndim(all) == 3 && lk_tensor_size(all, 1) == LK_SUMMARY_ROWS &&
                      lk_tensor_size(all, 2) == lk_tensor_size(x, 1) &&
                      all->storage->device == x->storage->device),
             "summaries of shape %s do not suit an input of shape %s", LK_SHAPE_TEXT(&all->layout.shape),
             LK_SHAPE_TEXT(&x->layout.shape));
  return LK_OK;
}

static lk_status check_written(lk_tensor *statistic) {
  bool recorded = false;
  LK_TRY(lk_claims_check_write(statistic));
  LK_TRY(lk_in_place_check(statistic, NULL, 0, &recorded));
  LK_REQUIRE(!recorded,
             "the running statistics are changed in place, so they cannot be in the graph; detach them");
  return LK_OK;
}

/* Gives the summaries too, if it trains. */
static lk_status find_factors(lk_tensor *x, const lk_batch_norm_options *options, lk_tensor **summaries,
                              lk_tensor **factors) {
  lk_tensor *given[GIVEN] = {options->running_mean, options->running_var,
                             options->training ? options->batches : NULL, options->weight, options->bias};
  int64_t channels = lk_tensor_size(x, 1);
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_TRY(lk_tensor_list_new(GIVEN, &dense));
  for (int i = 0; i < GIVEN; i++) {
    if (!given[i]) continue;
    if (i < WRITTEN && options->training) LK_TRY(check_written(given[i]));
    LK_TRY(lk_tensor_dense(given[i], given[i]->dtype, &dense.items[i]));
  }
  LK_TRY(lk_tensor_new(&(lk_shape){2, {LK_FACTOR_ROWS, channels}}, LK_FLOAT64, x->storage->device, factors));
  if (options->training && options->summaries)
    LK_TRY(lk_tensor_dense(options->summaries, LK_FLOAT64, summaries));
  lk_batch_norm_arguments arguments = {channels,
                                       summaries_of(*summaries),
                                       vector_of(dense.items[RUNNING_MEAN]),
                                       vector_of(dense.items[RUNNING_VAR]),
                                       vector_of(dense.items[GIVEN_WEIGHT]),
                                       vector_of(dense.items[GIVEN_BIAS]),
                                       options->eps,
                                       options->momentum.number.as.real,
                                       .varying_momentum = vector_of(options->momentum.tensor).data,
                                       .batches = vector_of(dense.items[BATCHES]).data,
                                       .factors = lk_tensor_data(*factors)};
  if (options->training && !options->summaries)
    LK_TRY(lk_channel_summary(x, &arguments, summaries));
  else if (channels > 0)
    LK_TRY(lk_kernel_run(&factors_kernel, x->storage->device, LK_FLOAT64, &arguments));
  for (int i = 0; i < WRITTEN && options->training; i++) {
    if (!given[i]) continue;
    given[i]->storage->version++;
    if (dense.items[i] != given[i]) LK_TRY(lk_tensor_copy(given[i], dense.items[i]));
  }
  return LK_OK;
}

/* The factors hold all that backward needs of the vectors, so those may change before it runs. */
static lk_status record(lk_tensor *x, const lk_batch_norm_options *options, lk_tensor *summaries,
                        lk_tensor *factors, lk_tensor *result) {
  static const lk_node_type type = {"batch_norm", sizeof(norm_state), .backward = norm_backward,
                                    .differentiable_backward = norm_differentiable_backward};
  LK_AUTO lk_tensor *for_grad = NULL;
  LK_AUTO lk_tensor *for_scale = NULL;
  LK_TRY(lk_channel_take_carriers(options->summaries ? options->own_summary : summaries, x, &for_grad,
                                  &for_scale));
  lk_tensor *inputs[INPUTS] = {x,
                               summaries && options->summaries ? options->summaries : summaries,
                               options->weight,
                               options->bias,
                               for_grad,
                               for_scale};
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, inputs, INPUTS, result, &node));
  if (!node) return LK_OK;
  *(norm_state *)node->state = (norm_state){options->eps, lk_tensor_keeps_channels_last(x)};
  if (lk_graph_needed(&inputs[SUMMARIES], BIAS - SUMMARIES + 1)) LK_TRY(lk_node_save(node, SAVED_INPUT, x));
  LK_TRY(lk_node_save(node, SAVED_SUMMARIES, summaries));
  return lk_node_save(node, SAVED_FACTORS, factors);
}

lk_status lk_batch_norm(lk_tensor *x, const lk_batch_norm_options *options, lk_tensor **out) {
  LK_TRY(lk_batch_norm_check(x, options));
  LK_REQUIRE(!options->training || options->summaries || x->numel == 0 || x->numel > lk_tensor_size(x, 1),
             "expected more than 1 value per channel when training, got an input of shape %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  bool channels_last = lk_tensor_keeps_channels_last(x);
  LK_AUTO lk_tensor *summaries = NULL;
  LK_AUTO lk_tensor *factors = NULL;
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(find_factors(x, options, &summaries, &factors));
  LK_TRY(lk_channel_prepare(x, channels_last, &dense));
  lk_channel_affine_arguments line = {.centre = factor_row(factors, LK_FACTOR_MEAN),
                                      .scale = factor_row(factors, LK_FACTOR_SCALE),
                                      .shift = factor_row(factors, LK_FACTOR_BIAS),
                                      .scale_by = 1,
                                      .shift_by = 1};
  LK_TRY(lk_channel_run_affine(dense, channels_last, line, &y));
  LK_TRY(lk_tensor_cast_keeping_format(&y, x->dtype));
  LK_TRY(record(x, options, summaries, factors, y));
  return lk_tensor_move(&y, out);
}
