#include "ops/create.h"

#include "autograd/autograd.h"
#include "kernels/create.h"
#include "ops/elementwise.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel arange_kernel = {.name = "arange"};

static lk_dtype dtype_option(const lk_value options[3], lk_dtype fallback) {
  return options[0].given ? options[0].dtype : fallback;
}

static lk_device *device_option(const lk_value options[3], lk_device *fallback) {
  return options[1].given ? options[1].device : fallback;
}

lk_status lk_creation_begin(const lk_value options[3], const lk_shape *shape, lk_dtype dtype,
                            lk_device *device, lk_results *out) {
  LK_TRY(lk_tensor_new(shape, dtype_option(options, dtype), device_option(options, device), &out->tensor));
  return lk_tensor_set_requires_grad(out->tensor, options[2].flag);
}

lk_status lk_creation_begin_like(const lk_value options[3], const lk_tensor *model, lk_results *out) {
  return lk_creation_begin(options, &model->layout.shape, model->dtype, model->storage->device, out);
}

lk_status lk_full(const lk_shape *shape, lk_scalar value, lk_dtype dtype, lk_device *device,
                  lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_new(shape, dtype, device, &y));
  LK_TRY(lk_tensor_fill(y, value));
  return lk_tensor_move(&y, out);
}

static lk_status progression(int64_t count, lk_scalar start, lk_scalar step, lk_dtype dtype,
                             lk_device *device, lk_tensor **out) {
  bool real = start.dtype == LK_FLOAT64 || step.dtype == LK_FLOAT64 || lk_dtype_is_floating(dtype);
  lk_dtype computed = !real ? LK_INT64 : dtype == LK_FLOAT32 ? LK_FLOAT32 : LK_FLOAT64;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {count}}, computed, device, &y));
  lk_arange_arguments arguments = {count, real ? lk_scalar_real(lk_scalar_to_real(start)) : start,
                                   real ? lk_scalar_real(lk_scalar_to_real(step)) : step, lk_tensor_data(y)};
  if (count > 0) LK_TRY(lk_kernel_run(&arange_kernel, device, computed, &arguments));
  LK_TRY(lk_tensor_cast(&y, dtype));
  return lk_tensor_move(&y, out);
}

static bool any_real(lk_scalar a, lk_scalar b, lk_scalar c) {
  return a.dtype == LK_FLOAT64 || b.dtype == LK_FLOAT64 || c.dtype == LK_FLOAT64;
}

lk_status lk_arange(lk_scalar start, lk_scalar end, lk_scalar step, lk_dtype dtype, lk_device *device,
                    lk_tensor **out) {
  double from = lk_scalar_to_real(start), to = lk_scalar_to_real(end), by = lk_scalar_to_real(step);
  /* Large integers that are close together would lose their difference as doubles. */
  bool real = any_real(start, end, step);
  __int128 exact = real ? 0 : (__int128)end.as.integer - start.as.integer;
  double distance = real ? to - from : (double)exact;
  LK_REQUIRE(by != 0 && distance / by >= 0, "a step of %g never leads from %g to %g", by, from, to);
  LK_REQUIRE(distance / by < 0x1p56, "the range from %g to %g by %g is too large", from, to, by);
  int64_t count = real ? (int64_t)ceil(distance / by)
                       : (int64_t)(exact / step.as.integer) + (exact % step.as.integer != 0);
  if (!lk_dtype_is_floating(dtype)) { /* As in PyTorch, only the count comes from the fractions. */
    LK_TRY(lk_scalar_convert(start, LK_INT64, &start));
    LK_TRY(lk_scalar_convert(step, LK_INT64, &step));
  }
  return progression(count, start, step, dtype, device, out);
}

lk_status lk_check_default_dtype(lk_scalar value, lk_dtype dtype) {
  double real = lk_scalar_to_real(value);
  LK_REQUIRE(dtype != LK_BOOL || value.dtype == LK_BOOL,
             "the number %.17g follows a boolean, which makes the tensor bool; give a dtype", real);
  if (dtype == LK_BOOL) return LK_OK;
  float stored = (float)real;
  LK_REQUIRE(
      value.dtype != LK_INT64 || (__int128)stored == value.as.integer,
      "%lld would become %.0f in float32, the default dtype; give dtype = \"int64\" or \"float64\" to keep "
      "it, or \"float32\" to round it",
      (long long)value.as.integer, stored);
  LK_REQUIRE(isfinite(stored) || !isfinite(real),
             "%g would become infinite in float32, the default dtype; give dtype = \"float64\" to keep it",
             real);
  return LK_OK;
}

static lk_status filled(const lk_value options[3], const lk_shape *shape, lk_scalar value, lk_results *out) {
  lk_dtype dtype = value.dtype == LK_BOOL ? LK_BOOL : LK_FLOAT32;
  if (!options[0].given) LK_TRY(lk_check_default_dtype(value, dtype));
  LK_TRY(lk_creation_begin(options, shape, dtype, lk_device_cpu(), out));
  return lk_tensor_fill(out->tensor, value);
}

static lk_status filled_like(const lk_value options[3], const lk_tensor *model, lk_scalar value,
                             lk_results *out) {
  LK_TRY(lk_creation_begin_like(options, model, out));
  return lk_tensor_fill(out->tensor, value);
}

LK_OP(empty, "shape shape" LK_CREATION_OPTIONS, "A tensor with unspecified contents.") {
  return lk_creation_begin(in + 1, &in[0].shape, LK_FLOAT32, lk_device_cpu(), out);
}

LK_OP(zeros, "shape shape" LK_CREATION_OPTIONS, "A tensor of zeros.") {
  return filled(in + 1, &in[0].shape, lk_scalar_integer(0), out);
}

LK_OP(ones, "shape shape" LK_CREATION_OPTIONS, "A tensor of ones.") {
  return filled(in + 1, &in[0].shape, lk_scalar_integer(1), out);
}

LK_OP(full, "shape shape, scalar value" LK_CREATION_OPTIONS, "A tensor of one value.") {
  return filled(in + 2, &in[0].shape, in[1].scalar, out);
}

LK_OP(empty_like, "tensor x" LK_CREATION_OPTIONS, "empty, with the shape, dtype and device of x.") {
  return lk_creation_begin_like(in + 1, in[0].tensor, out);
}

LK_OP(zeros_like, "tensor x" LK_CREATION_OPTIONS, "zeros, with the shape, dtype and device of x.") {
  return filled_like(in + 1, in[0].tensor, lk_scalar_integer(0), out);
}

LK_OP(ones_like, "tensor x" LK_CREATION_OPTIONS, "ones, with the shape, dtype and device of x.") {
  return filled_like(in + 1, in[0].tensor, lk_scalar_integer(1), out);
}

LK_OP(full_like, "tensor x, scalar value" LK_CREATION_OPTIONS,
      "full, with the shape, dtype and device of x.") {
  return filled_like(in + 2, in[0].tensor, in[1].scalar, out);
}

static lk_status begin_new(const lk_value *in, const lk_value options[3], lk_results *out) {
  return lk_creation_begin(options, &in[1].shape, in[0].tensor->dtype, in[0].tensor->storage->device, out);
}

LK_OP(new_empty, "tensor x, shape shape" LK_CREATION_OPTIONS, "empty, with the dtype and device of x.") {
  return begin_new(in, in + 2, out);
}

LK_OP(new_zeros, "tensor x, shape shape" LK_CREATION_OPTIONS, "zeros, with the dtype and device of x.") {
  LK_TRY(begin_new(in, in + 2, out));
  return lk_tensor_fill(out->tensor, lk_scalar_integer(0));
}

LK_OP(new_ones, "tensor x, shape shape" LK_CREATION_OPTIONS, "ones, with the dtype and device of x.") {
  LK_TRY(begin_new(in, in + 2, out));
  return lk_tensor_fill(out->tensor, lk_scalar_integer(1));
}

LK_OP(new_full, "tensor x, shape shape, scalar value" LK_CREATION_OPTIONS,
      "full, with the dtype and device of x.") {
  LK_TRY(begin_new(in, in + 3, out));
  return lk_tensor_fill(out->tensor, in[2].scalar);
}

LK_OP(eye, "integer n, integer? m" LK_CREATION_OPTIONS, "An n by m matrix with ones on its diagonal.") {
  int64_t n = in[0].integer, m = in[1].given ? in[1].integer : n;
  LK_AUTO lk_tensor *diagonal = NULL;
  LK_TRY(filled(in + 2, &(lk_shape){2, {n, m}}, lk_scalar_integer(0), out));
  LK_TRY(
      lk_tensor_alias(out->tensor, (lk_layout){.shape = {1, {LK_MIN(n, m)}}, .stride = {m + 1}}, &diagonal));
  return lk_tensor_fill(diagonal, lk_scalar_integer(1));
}

LK_OP(arange, "scalar start, scalar? stop, scalar? step" LK_CREATION_OPTIONS,
      "From start up to, not including, stop; or from 0 up to start. Integers give int64.") {
  lk_scalar start = in[1].given ? in[0].scalar : lk_scalar_integer(0), end = in[in[1].given].scalar;
  lk_scalar step = in[2].given ? in[2].scalar : lk_scalar_integer(1);
  lk_dtype dtype = dtype_option(in + 3, any_real(start, end, step) ? LK_FLOAT32 : LK_INT64);
  LK_TRY(lk_arange(start, end, step, dtype, device_option(in + 3, lk_device_cpu()), &out->tensor));
  return lk_tensor_set_requires_grad(out->tensor, in[5].flag);
}

static lk_status real_linspace(double start, double stop, int64_t count, lk_dtype dtype, lk_device *device,
                               lk_tensor **out) {
  double step = count > 1 ? (stop - start) / (double)(count - 1) : 0;
  LK_TRY(progression(count, lk_scalar_real(start), lk_scalar_real(step), dtype, device, out));
  if (count <= 1) return LK_OK;
  LK_AUTO lk_tensor *last = NULL; /* The rounded steps may miss the end. */
  LK_TRY(lk_tensor_alias(*out, lk_layout_narrow(&(*out)->layout, 0, count - 1, 1), &last));
  return lk_tensor_fill(last, lk_scalar_real(stop));
}

/* Truncation turns a rounding error into a whole unit, so this rounds just as PyTorch does. It truncates both
 * ends, and measures each value from the nearer one. */
static lk_status integer_linspace(double start, double stop, int64_t count, lk_dtype dtype, lk_device *device,
                                  lk_tensor **out) {
  start = trunc(start), stop = trunc(stop);
  LK_TRY(real_linspace(start, stop, count, LK_FLOAT64, device, out));
  if (count > 1) {
    int64_t later = count - count / 2;
    LK_AUTO lk_tensor *values = NULL;
    LK_AUTO lk_tensor *place = NULL;
    LK_TRY(
        progression(later, lk_scalar_integer(later - 1), lk_scalar_integer(-1), LK_FLOAT64, device, &values));
    LK_TRY(LK_APPLY(mul, &values, LK_TENSOR(values), LK_REAL((stop - start) / (double)(count - 1))));
    LK_TRY(LK_APPLY(sub, &values, LK_REAL(stop), LK_TENSOR(values)));
    LK_TRY(lk_tensor_alias(*out, lk_layout_narrow(&(*out)->layout, 0, count / 2, later), &place));
    LK_TRY(lk_tensor_copy(place, values));
  }
  return lk_tensor_cast(out, dtype);
}

lk_status lk_number_read(const lk_value *value, double *out) {
  lk_scalar number = lk_scalar_real(value->number);
  if (value->is_tensor) LK_TRY(lk_tensor_item(value->tensor, &number));
  *out = lk_scalar_to_real(number);
  return LK_OK;
}

lk_status lk_linspace(double start, double stop, int64_t count, lk_dtype dtype, lk_device *device,
                      lk_tensor **out) {
  return (lk_dtype_is_floating(dtype) ? real_linspace : integer_linspace)(start, stop, count, dtype, device,
                                                                          out);
}

/* Reads the first two arguments. A tensor among them decides the device, unless an option does. */
static lk_status read_ends(const lk_value *in, const lk_value options[3], double ends[2],
                           lk_device **device) {
  *device = lk_device_cpu();
  for (int i = 0; i < 2; i++) {
    LK_TRY(lk_number_read(&in[i], &ends[i]));
    if (in[i].is_tensor && *device == lk_device_cpu()) *device = in[i].tensor->storage->device;
  }
  *device = device_option(options, *device);
  return LK_OK;
}

LK_OP(linspace, "number|tensor start, number|tensor stop, integer steps" LK_CREATION_OPTIONS,
      "Evenly spaced values, both ends included.") {
  double ends[2] = {0};
  lk_device *device = NULL;
  LK_TRY(read_ends(in, in + 3, ends, &device));
  LK_TRY(
      lk_linspace(ends[0], ends[1], in[2].integer, dtype_option(in + 3, LK_FLOAT32), device, &out->tensor));
  return lk_tensor_set_requires_grad(out->tensor, in[5].flag);
}

LK_OP(logspace,
      "number|tensor start, number|tensor stop, integer steps, number base = 10" LK_CREATION_OPTIONS,
      "base to the power of each value of linspace.") {
  double ends[2] = {0};
  lk_device *device = NULL;
  LK_TRY(read_ends(in, in + 4, ends, &device));
  lk_dtype dtype = dtype_option(in + 4, LK_FLOAT32);
  for (int i = 0; i < 2 && !lk_dtype_is_floating(dtype); i++) ends[i] = trunc(ends[i]);
  LK_TRY(lk_linspace(ends[0], ends[1], in[2].integer, LK_FLOAT64, device, &out->tensor));
  LK_TRY(LK_APPLY(pow, &out->tensor, LK_REAL(in[3].number), LK_TENSOR(out->tensor)));
  LK_TRY(lk_tensor_cast(&out->tensor, dtype));
  return lk_tensor_set_requires_grad(out->tensor, in[6].flag);
}
