/* Making tensors, and reaching their elements. */
#include "api/api.h"

#include "tensor/claim.h"

#include <string.h>

LK_ASSERT_SAME(BOOL);
LK_ASSERT_SAME(UINT8);
LK_ASSERT_SAME(INT32);
LK_ASSERT_SAME(INT64);
LK_ASSERT_SAME(FLOAT16);
LK_ASSERT_SAME(BFLOAT16);
LK_ASSERT_SAME(FLOAT32);
LK_ASSERT_SAME(FLOAT64);
LK_ASSERT_SAME(MAX_DIMS);
_Static_assert(sizeof(lk_api_shape) == sizeof(lk_shape) &&
                   offsetof(lk_api_shape, size) == offsetof(lk_shape, size),
               "lk_tensor_shape lends a tensor's own shape");

static bool is_dtype(int64_t dtype) { return dtype >= 0 && dtype < LK_DTYPE_COUNT; }

lk_status lk_import_dtype(int64_t dtype, lk_dtype *out) {
  LK_REQUIRE(is_dtype(dtype), "%lld is not a dtype, such as LK_FLOAT32", (long long)dtype);
  *out = (lk_dtype)dtype;
  return LK_OK;
}

lk_status lk_import_shape(const lk_api_shape *shape, lk_shape *out) {
  LK_REQUIRE(shape, "the shape is NULL");
  LK_REQUIRE(shape->ndim >= 0 && shape->ndim <= LK_MAX_DIMS, "a shape has from 0 to %d dimensions, got %d",
             LK_MAX_DIMS, shape->ndim);
  *out = (lk_shape){.ndim = shape->ndim};
  memcpy(out->size, shape->size, (size_t)shape->ndim * sizeof *shape->size);
  return LK_OK;
}

lk_status lk_import_list(const lk_api_tensor_list *list, const char *noun, lk_tensor_list *out) {
  LK_REQUIRE(list && (list->items || list->count == 0), "the list of %ss is NULL", noun);
  LK_REQUIRE(list->count >= 0 && list->count <= INT32_MAX, "a list cannot have %lld %ss",
             (long long)list->count, noun);
  for (int64_t i = 0; i < list->count; i++)
    LK_REQUIRE(list->items[i], "%s %lld is NULL", noun, lk_ordinal(i));
  *out = (lk_tensor_list){list->items, list->count};
  return LK_OK;
}

lk_status lk_import_parameters(const lk_api_tensor_list *list, lk_tensor_list *out) {
  LK_TRY(lk_import_list(list, "parameter", out));
  LK_REQUIRE(out->count > 0, "the list of parameters is empty");
  for (int64_t i = 0; i < out->count; i++) {
    for (int64_t j = 0; j < i; j++)
      LK_REQUIRE(out->items[i] != out->items[j], "parameters %lld and %lld are the same tensor; list it once",
                 lk_ordinal(j), lk_ordinal(i));
  }
  return LK_OK;
}

void lk_export_list(lk_tensor_list *list, lk_api_tensor_list *out) {
  lk_api_tensor_list_clear(out);
  *out = (lk_api_tensor_list){list->items, list->count};
  *list = (lk_tensor_list){0};
}

const char *lk_api_dtype_name(lk_api_dtype dtype) {
  return is_dtype(dtype) ? lk_dtype_name((lk_dtype)dtype) : NULL;
}

int64_t lk_api_dtype_size(lk_api_dtype dtype) {
  return is_dtype(dtype) ? lk_dtype_size((lk_dtype)dtype) : -1;
}

lk_api_scalar lk_api_scalar_integer(int64_t value) {
  return (lk_api_scalar){LK_API_INT64, {.integer = value}};
}

lk_api_scalar lk_api_scalar_real(double value) { return (lk_api_scalar){LK_API_FLOAT64, {.real = value}}; }

lk_api_status lk_api_tensor_new(const lk_api_shape *shape, lk_api_dtype dtype, lk_device *device,
                                lk_tensor **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(device);
  LK_REQUIRE_GIVEN(out);
  lk_shape own_shape;
  lk_dtype own_dtype;
  LK_TRY(lk_import_shape(shape, &own_shape));
  LK_TRY(lk_import_dtype(dtype, &own_dtype));
  return lk_tensor_new(&own_shape, own_dtype, device, out);
}

/* Outside memory */

static lk_status import_layout(const lk_api_shape *shape, const int64_t *strides, int64_t room,
                               lk_layout *out) {
  lk_shape own;
  int64_t numel = 0, last = 0;
  LK_TRY(lk_import_shape(shape, &own));
  LK_TRY(lk_shape_count(&own, &numel));
  *out = lk_layout_contiguous(&own);
  for (int dim = 0; dim < own.ndim && numel > 0; dim++) {
    LK_REQUIRE(!strides || strides[dim] >= 0, "the stride of dimension %d is negative", dim + 1);
    if (strides && own.size[dim] > 1) out->stride[dim] = strides[dim];
    int64_t reach = 0;
    if (__builtin_mul_overflow(out->stride[dim], own.size[dim] - 1, &reach) ||
        __builtin_add_overflow(last, reach, &last))
      last = INT64_MAX;
  }
  LK_REQUIRE(numel == 0 || last < room, "shape %s%s does not fit in the memory, which holds %lld elements",
             LK_SHAPE_TEXT(&own), strides ? " with these strides" : "", (long long)room);
  return LK_OK;
}

static void keep(void *context) { (void)context; }

lk_api_status lk_api_tensor_wrap(const lk_api_memory *memory, const lk_api_shape *shape,
                                 const int64_t *strides, lk_api_dtype dtype, lk_tensor **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(memory);
  LK_REQUIRE_GIVEN(memory->data);
  LK_REQUIRE_GIVEN(memory->device);
  LK_REQUIRE_GIVEN(out);
  lk_dtype own_dtype;
  lk_layout layout;
  LK_TRY(lk_import_dtype(dtype, &own_dtype));
  size_t size = (size_t)lk_dtype_size(own_dtype);
  LK_REQUIRE(memory->bytes <= INT64_MAX, "the memory cannot have %zu bytes", memory->bytes);
  LK_REQUIRE((uintptr_t)memory->data % size == 0, "memory for %s must be aligned to %zu bytes",
             lk_dtype_name(own_dtype), size);
  LK_TRY(import_layout(shape, strides, (int64_t)(memory->bytes / size), &layout));

  lk_storage *storage = NULL;
  LK_TRY(
      lk_storage_wrap(memory->device, memory->data, memory->bytes, (lk_memory_owner){keep, NULL}, &storage));
  lk_status status = lk_tensor_on(storage, own_dtype, &layout, out);
  if (status == LK_OK && memory->release)
    storage->owner = (lk_memory_owner){memory->release, memory->context};
  lk_storage_release(storage);
  return status;
}

/* References */

lk_tensor *lk_api_tensor_retain(lk_tensor *tensor) {
  LK_ENTER_OR(NULL);
  return lk_tensor_retain(tensor);
}

static void release(void *tensor) { lk_tensor_release(tensor); }

void lk_api_tensor_release(lk_tensor *tensor) { lk_gate_release(release, tensor); }

void lk_api_tensor_list_clear(lk_api_tensor_list *list) {
  if (!list) return;
  for (int64_t i = 0; list->items && i < list->count; i++) lk_api_tensor_release(list->items[i]);
  free(list->items);
  *list = (lk_api_tensor_list){0};
}

/* Properties */

const lk_api_shape *lk_api_tensor_shape(const lk_tensor *tensor) {
  return tensor ? (const lk_api_shape *)&tensor->layout.shape : NULL;
}

const int64_t *lk_api_tensor_strides(const lk_tensor *tensor) {
  return tensor ? tensor->layout.stride : NULL;
}

lk_api_dtype lk_api_tensor_dtype(const lk_tensor *tensor) { return tensor ? (int)tensor->dtype : -1; }

lk_device *lk_api_tensor_device(const lk_tensor *tensor) { return tensor ? lk_tensor_device(tensor) : NULL; }

int64_t lk_api_tensor_numel(const lk_tensor *tensor) { return tensor ? tensor->numel : -1; }

bool lk_api_tensor_is_contiguous(const lk_tensor *tensor) {
  return tensor && lk_tensor_is_contiguous(tensor);
}

/* Elements */

lk_api_status lk_api_tensor_data(lk_tensor *tensor, const void **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  LK_REQUIRE_GIVEN(out);
  LK_TRY(lk_claims_check_read(tensor));
  *out = lk_tensor_data(tensor);
  return LK_OK;
}

lk_api_status lk_api_tensor_mutable_data(lk_tensor *tensor, void **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  LK_REQUIRE_GIVEN(out);
  LK_TRY(lk_claims_check_write(tensor));
  LK_TRY(lk_tensor_check_writable(tensor));
  tensor->storage->version++;
  *out = lk_tensor_data(tensor);
  return LK_OK;
}

lk_api_status lk_api_tensor_read(lk_tensor *tensor, void *host) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  if (tensor->numel == 0) return LK_OK;
  LK_REQUIRE_GIVEN(host);
  LK_TRY(lk_claims_check_read(tensor));
  return lk_tensor_read(tensor, host);
}

lk_api_status lk_api_tensor_write(lk_tensor *tensor, const void *host) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  if (tensor->numel == 0) return LK_OK;
  LK_REQUIRE_GIVEN(host);
  LK_TRY(lk_claims_check_write(tensor));
  return lk_tensor_write(tensor, host);
}

lk_api_status lk_api_tensor_item(lk_tensor *tensor, lk_api_scalar *out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(tensor);
  LK_REQUIRE_GIVEN(out);
  lk_scalar item;
  LK_TRY(lk_claims_check_read(tensor));
  LK_TRY(lk_tensor_item(tensor, &item));
  *out = item.dtype == LK_FLOAT64 ? lk_api_scalar_real(item.as.real)
                                  : (lk_api_scalar){(int)item.dtype, {.integer = item.as.integer}};
  return LK_OK;
}
