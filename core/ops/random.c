#include "ops/random.h"

#include "autograd/in_place.h"
#include "device/capturing.h"
#include "kernels/random.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/generator.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel uniform_kernel = {.name = "uniform"}, normal_kernel = {.name = "normal"},
                 integers_kernel = {.name = "integers"}, keep_mask_kernel = {.name = "keep_mask"};

static lk_status check_not_recorded(void) {
  return lk_capture_refuse("draw random numbers on the CPU, since every replay would use the same ones");
}

static lk_status generate(lk_kernel *kernel, int per_block, lk_random_arguments arguments, lk_tensor *dense) {
  if (dense->numel == 0) return LK_OK;
  if (dense->storage->device->table->host_memory) LK_TRY(check_not_recorded());
  arguments.stream = lk_random_take((uint64_t)LK_CEIL_DIV(dense->numel, per_block));
  arguments.count = dense->numel;
  arguments.output = lk_tensor_data(dense);
  return lk_kernel_run(kernel, dense->storage->device, dense->dtype, &arguments);
}

static lk_status overwrite(lk_tensor *x, lk_kernel *kernel, lk_dtype dtype, lk_random_arguments arguments) {
  bool recorded = false;
  LK_TRY(lk_in_place_check(x, NULL, 0, &recorded));
  if (!recorded && x->dtype == dtype && lk_tensor_is_contiguous(x)) {
    x->storage->version++;
    return generate(kernel, 2, arguments, x);
  }
  LK_AUTO lk_tensor *values = NULL;
  LK_TRY(lk_tensor_new(&x->layout.shape, dtype, x->storage->device, &values));
  LK_TRY(generate(kernel, 2, arguments, values));
  return lk_assign(x, LK_TENSOR(values));
}

lk_status lk_fill_uniform(lk_tensor *x, double low, double high) {
  static const int precisions[] = {
      [LK_FLOAT16] = 11, [LK_BFLOAT16] = 8, [LK_FLOAT32] = 24, [LK_FLOAT64] = 53};
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(low <= high && isfinite(high - low), "the range from %g to %g is empty or not finite", low,
             high);
  return overwrite(
      x, &uniform_kernel, lk_dtype_widened(x->dtype),
      (lk_random_arguments){.shift = low, .scale = high - low, .precision = precisions[x->dtype]});
}

lk_status lk_fill_normal(lk_tensor *x, double mean, double deviation) {
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(deviation >= 0, "std cannot be negative, got %g", deviation);
  return overwrite(x, &normal_kernel, lk_dtype_widened(x->dtype),
                   (lk_random_arguments){.shift = mean, .scale = deviation});
}

lk_status lk_fill_integers(lk_tensor *x, int64_t low, int64_t high) {
  LK_REQUIRE(low < high, "low must be less than high, got %lld and %lld", (long long)low, (long long)high);
  lk_scalar fitted;
  LK_TRY(lk_scalar_convert(lk_scalar_integer(low), x->dtype, &fitted));
  LK_TRY(lk_scalar_convert(lk_scalar_integer(high - 1), x->dtype, &fitted));
  return overwrite(x, &integers_kernel, LK_INT64,
                   (lk_random_arguments){.low = low, .span = (uint64_t)high - (uint64_t)low});
}

lk_status lk_permutation(int64_t count, lk_random stream, lk_tensor **out) {
  LK_TRY(lk_tensor_new(&(lk_shape){1, {count}}, LK_INT64, lk_device_cpu(), out));
  int64_t *order = lk_tensor_data(*out);
  for (int64_t i = 0; i < count; i++) {
    int64_t place =
        LK_RANDOM_INTEGER(lk_random_half(lk_random_block_at(stream, (uint64_t)i), 0), 0, (uint64_t)i + 1);
    order[i] = place < i ? order[place] : i;
    order[place] = i;
  }
  return LK_OK;
}

lk_status lk_dropout_again(lk_tensor *x, double p, lk_random stream, lk_tensor **out) {
  if (p == 0 || p == 1) return lk_dropout(x, p, out);
  LK_AUTO lk_tensor *mask = NULL;
  LK_TRY(lk_tensor_new(&x->layout.shape, LK_BOOL, x->storage->device, &mask));
  lk_random_arguments arguments = {.stream = stream,
                                   .count = mask->numel,
                                   .output = lk_tensor_data(mask),
                                   .threshold = (uint32_t)(p * 0x1p32)};
  LK_TRY(lk_kernel_run(&keep_mask_kernel, x->storage->device, LK_BOOL, &arguments));
  return LK_APPLY(masked_scale, out, LK_TENSOR(mask), LK_TENSOR(x), LK_REAL(1 / (1 - p)));
}

lk_status lk_dropout(lk_tensor *x, double p, lk_tensor **out) {
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(p >= 0 && p <= 1, "p must be from 0 to 1, got %g", p);
  if (p == 0) return lk_tensor_share(x, out);
  if (p == 1) return LK_APPLY(mul, out, LK_TENSOR(x), LK_INTEGER(0));
  LK_AUTO lk_tensor *mask = NULL;
  LK_TRY(lk_tensor_new(&x->layout.shape, LK_BOOL, x->storage->device, &mask));
  LK_TRY(generate(&keep_mask_kernel, 4, (lk_random_arguments){.threshold = (uint32_t)(p * 0x1p32)}, mask));
  return LK_APPLY(masked_scale, out, LK_TENSOR(mask), LK_TENSOR(x), LK_REAL(1 / (1 - p)));
}

/* A new leaf may be filled even though it requires a gradient. */
static lk_status fill_new(lk_status (*fill)(lk_tensor *, double, double), lk_results *out) {
  LK_NO_GRAD();
  return fill(out->tensor, 0, 1);
}

LK_OP(rand, "shape shape" LK_RANDOM_CREATION_OPTIONS, "Uniform values from 0 up to 1.") {
  LK_TRY(lk_creation_begin(in + 1, &in[0].shape, LK_FLOAT32, lk_device_cpu(), out));
  return fill_new(lk_fill_uniform, out);
}

LK_OP(randn, "shape shape" LK_RANDOM_CREATION_OPTIONS, "Standard normal values.") {
  LK_TRY(lk_creation_begin(in + 1, &in[0].shape, LK_FLOAT32, lk_device_cpu(), out));
  return fill_new(lk_fill_normal, out);
}

LK_OP(rand_like, "tensor x" LK_RANDOM_CREATION_OPTIONS, "rand, with the shape, dtype and device of x.") {
  LK_TRY(lk_creation_begin_like(in + 1, in[0].tensor, out));
  return fill_new(lk_fill_uniform, out);
}

LK_OP(randn_like, "tensor x" LK_RANDOM_CREATION_OPTIONS, "randn, with the shape, dtype and device of x.") {
  LK_TRY(lk_creation_begin_like(in + 1, in[0].tensor, out));
  return fill_new(lk_fill_normal, out);
}

LK_OP(randint, "integer low = 0, integer high, shape shape" LK_RANDOM_CREATION_OPTIONS,
      "Integers from low up to, not including, high. low may be left out.") {
  LK_NO_GRAD();
  LK_TRY(lk_creation_begin(in + 3, &in[2].shape, LK_INT64, lk_device_cpu(), out));
  return lk_fill_integers(out->tensor, in[0].integer, in[1].integer);
}

LK_OP(randperm,
      "integer n, *, integer? seed, device? device, dtype? dtype, " LK_GENERATOR_OPTION " -> tensor",
      "0 to n - 1 in random order. With a seed of its own it leaves the global generator alone.") {
  LK_REQUIRE(!in[1].given || !in[4].given, "give a seed or a generator, not both");
  lk_dtype dtype = in[3].given ? in[3].dtype : LK_INT64;
  lk_scalar last;
  LK_TRY(lk_scalar_convert(lk_scalar_integer(LK_MAX(in[0].integer, 1) - 1), dtype, &last));
  uint64_t blocks = (uint64_t)LK_MAX(in[0].integer, 0);
  if (!in[1].given) LK_TRY(check_not_recorded());
  LK_TRY(lk_permutation(in[0].integer,
                        in[1].given ? (lk_random){.seed = (uint64_t)in[1].integer} : lk_random_take(blocks),
                        &out->tensor));
  return lk_to(out->tensor, dtype, in[2].given ? in[2].device : lk_device_cpu(), &out->tensor);
}

LK_OP(uniform_, "tensor x, number low = 0, number high = 1, *, " LK_GENERATOR_OPTION " -> tensor",
      "Fills x with uniform values from low up to high.") {
  LK_TRY(lk_fill_uniform(in[0].tensor, in[1].number, in[2].number));
  return lk_tensor_share(in[0].tensor, &out->tensor);
}

LK_OP(normal_, "tensor x, number mean = 0, number std = 1, *, " LK_GENERATOR_OPTION " -> tensor",
      "Fills x with normal values.") {
  LK_TRY(lk_fill_normal(in[0].tensor, in[1].number, in[2].number));
  return lk_tensor_share(in[0].tensor, &out->tensor);
}

LK_FUNCTIONAL_OP(dropout, "tensor x, number p = 0.5, bool training = true -> tensor",
                 "In training, zeroes each element with probability p and scales the rest by 1 / (1 - p).") {
  LK_REQUIRE(in[1].number >= 0 && in[1].number <= 1, "p must be from 0 to 1, got %g", in[1].number);
  return lk_dropout(in[0].tensor, in[2].flag ? in[1].number : 0, &out->tensor);
}
