#include "io/npy.h"

#include "base/text.h"
#include "io/elements.h"
#include "io/npy_header.h"
#include "io/replacement.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <string.h>

static const char *const types[LK_DTYPE_COUNT] = {
    [LK_FLOAT64] = "f8", [LK_FLOAT32] = "f4", [LK_FLOAT16] = "f2", [LK_INT64] = "i8",
    [LK_INT32] = "i4",   [LK_UINT8] = "u1",   [LK_BOOL] = "b1",
};

/* Reading */

static lk_status find_dtype(const char *type, lk_dtype *out) {
  for (*out = 0; *out < LK_DTYPE_COUNT; ++*out) {
    if (types[*out] && strcmp(type, types[*out]) == 0) return LK_OK;
  }
  LK_EXPECT(type[0] != 'O', "it holds pickled Python objects, which are never read");
  return LK_FAIL(
      LK_ERROR_IO,
      "its dtype '%s' is not supported; convert it with astype to float64, float32, float16, int64, "
      "int32, uint8 or bool%s",
      type, strcmp(type, "u2") == 0 || strcmp(type, "u4") == 0 ? ", or open it as a TokenFile" : "");
}

static void reverse_bytes(uint8_t *data, int64_t count, int width) {
  for (int64_t i = 0; i < count; i++, data += width) {
    for (int low = 0, high = width - 1; low < high; low++, high--) {
      uint8_t byte = data[low];
      data[low] = data[high];
      data[high] = byte;
    }
  }
}

static lk_status from_fortran_order(lk_tensor *stored, lk_tensor **out) {
  lk_layout layout = stored->layout;
  for (int dim = 0; dim < layout.shape.ndim; dim++)
    layout.stride[dim] = lk_shape_product(&layout.shape, 0, dim);
  LK_AUTO lk_tensor *view = NULL;
  LK_TRY(lk_tensor_alias(stored, layout, &view));
  return lk_tensor_duplicate(view, stored->dtype, lk_device_cpu(), out);
}

static lk_status read_array(const lk_source *file, lk_tensor **out) {
  lk_npy_header header = {0};
  lk_dtype dtype = LK_FLOAT32;
  LK_TRY(lk_npy_read_header(file, &header));
  LK_TRY(find_dtype(header.type, &dtype));
  LK_TRY(lk_npy_check_size(file, &header, (int)lk_dtype_size(dtype)));
  LK_AUTO lk_tensor *tensor = NULL;
  LK_TRY(lk_tensor_new(&header.shape, dtype, lk_device_cpu(), &tensor));
  if (tensor->numel == 0) return lk_tensor_move(&tensor, out);

  uint8_t *data = lk_tensor_data(tensor);
  LK_TRY(lk_source_read(file, header.data_start, data, lk_tensor_bytes(tensor)));
  if (header.big_endian) reverse_bytes(data, tensor->numel, (int)lk_dtype_size(dtype));
  for (int64_t i = 0; dtype == LK_BOOL && i < tensor->numel; i++) data[i] = data[i] != 0;
  return header.fortran_order ? from_fortran_order(tensor, out) : lk_tensor_move(&tensor, out);
}

lk_status lk_npy_read(const char *path, lk_tensor **out) {
  LK_AUTO_SOURCE(file);
  LK_TRY(lk_source_open(path, &file));
  lk_status status = read_array(&file, out);
  if (status != LK_OK) lk_error_prefix("cannot read %s", path);
  return status;
}

/* Writing */

enum { PREAMBLE = 10, ALIGNMENT = 64, FIRST_SIZE_DIGITS = 21 };

static lk_status write_bytes(void *file, const void *bytes, size_t count) {
  return lk_file_write(file, bytes, count);
}

static lk_status write_array(FILE *file, void *data) {
  lk_tensor *tensor = data;
  char buffer[512];
  lk_text header = lk_text_over(buffer, sizeof buffer);
  int ndim = lk_tensor_ndim(tensor);
  lk_text_add(&header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
              lk_dtype_size(tensor->dtype) == 1 ? '|' : '<', types[tensor->dtype]);
  for (int dim = 0; dim < ndim; dim++)
    lk_text_add(&header, "%s%lld", dim > 0 ? ", " : "", (long long)lk_tensor_size(tensor, dim));
  /* NumPy leaves room for the first size to grow in place. */
  int room =
      ndim > 0 ? FIRST_SIZE_DIGITS - snprintf(NULL, 0, "%lld", (long long)lk_tensor_size(tensor, 0)) : 0;
  lk_text_add(&header, "%s), }%*s", ndim == 1 ? "," : "", room, "");
  lk_text_add(&header, "%*s\n", ALIGNMENT - (int)((PREAMBLE + header.length + 1) % ALIGNMENT), "");

  uint8_t version_and_length[] = {1, 0, (uint8_t)header.length, (uint8_t)(header.length >> 8)};
  LK_TRY(lk_file_write(file, LK_NPY_MAGIC, strlen(LK_NPY_MAGIC)));
  LK_TRY(lk_file_write(file, version_and_length, sizeof version_and_length));
  LK_TRY(lk_file_write(file, buffer, header.length));
  return lk_elements_pour(tensor, write_bytes, file);
}

lk_status lk_npy_write(const char *path, lk_tensor *tensor) {
  LK_REQUIRE(types[tensor->dtype], "NumPy has no %s; convert the tensor to float32, or use safetensors",
             lk_dtype_name(tensor->dtype));
  lk_status status = lk_file_replace(path, write_array, tensor);
  if (status != LK_OK) lk_error_prefix("cannot write %s", path);
  return status;
}
