#include "io/npy.h"

#include "base/text.h"
#include "io/elements.h"
#include "io/npy_header.h"
#include "io/replacement.h"
#include "io/stored.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <string.h>

/* Reading */

static lk_status from_fortran_order(lk_tensor *stored, lk_tensor **out) {
  lk_layout layout = stored->layout;
  for (int dim = 0; dim < layout.shape.ndim; dim++)
    layout.stride[dim] = lk_shape_product(&layout.shape, 0, dim);
  LK_AUTO lk_tensor *view = NULL;
  LK_TRY(lk_tensor_alias(stored, layout, &view));
  return lk_tensor_duplicate(view, stored->dtype, lk_device_cpu(), out);
}

lk_status lk_npy_read_source(const lk_source *file, lk_tensor **out) {
  lk_npy_header header = {0};
  LK_TRY(lk_npy_read_header(file, &header));
  const lk_stored_type *type = lk_stored_from_npy(header.type);
  LK_EXPECT(header.type[0] != 'O', "it holds pickled Python objects, which are never read");
  LK_EXPECT(type, "its dtype '%s' is not supported; convert it with astype to floats, integers or bool",
            header.type);
  LK_TRY(lk_npy_check_size(file, &header, type->bytes));
  LK_AUTO lk_tensor *tensor = NULL;
  LK_TRY(lk_tensor_new(&header.shape, type->dtype, lk_device_cpu(), &tensor));
  if (tensor->numel == 0) return lk_tensor_move(&tensor, out);

  uint8_t *data = lk_tensor_data(tensor);
  LK_TRY(lk_source_read(file, header.data_start, data, (size_t)(tensor->numel * type->bytes)));
  LK_TRY(lk_stored_decode(type, header.big_endian, data, tensor->numel));
  return header.fortran_order ? from_fortran_order(tensor, out) : lk_tensor_move(&tensor, out);
}

lk_status lk_npy_read(const char *path, lk_tensor **out) {
  LK_AUTO_SOURCE(file);
  LK_TRY(lk_source_open(path, &file));
  lk_status status = lk_npy_read_source(&file, out);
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
              lk_dtype_size(tensor->dtype) == 1 ? '|' : '<', lk_stored_from_dtype(tensor->dtype)->npy);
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
  LK_REQUIRE(lk_stored_from_dtype(tensor->dtype)->npy,
             "NumPy has no %s; convert the tensor to float32, or use safetensors",
             lk_dtype_name(tensor->dtype));
  lk_status status = lk_file_replace(path, write_array, tensor);
  if (status != LK_OK) lk_error_prefix("cannot write %s", path);
  return status;
}
