#include "io/idx.h"

#include "io/gzip.h"
#include "io/source.h"
#include "tensor/layout.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum { MOST_COMPRESSION = 1032 }; /* deflate's limit */

typedef struct element_type {
  uint8_t code;
  int bytes;
  lk_dtype dtype;
} element_type;

static const element_type element_types[] = {{0x08, 1, LK_UINT8},   {0x09, 1, LK_INT32},
                                             {0x0B, 2, LK_INT32},   {0x0C, 4, LK_INT32},
                                             {0x0D, 4, LK_FLOAT32}, {0x0E, 8, LK_FLOAT64}};

static lk_status read_exactly(gzFile file, void *buffer, size_t bytes, const char *what) {
  size_t got = gzfread(buffer, 1, bytes, file);
  if (got == bytes) return LK_OK;
  LK_TRY(lk_gzip_check(file));
  return LK_FAIL(LK_ERROR_IO, "it is truncated: %s needs %zu bytes, but %zu remain", what, bytes, got);
}

static uint64_t big_endian(const uint8_t *bytes, int count) {
  uint64_t value = 0;
  for (int i = 0; i < count; i++) value = value << 8 | bytes[i];
  return value;
}

static lk_status read_header(gzFile file, const element_type **type, lk_shape *shape) {
  uint8_t magic[4], sizes[LK_MAX_DIMS][4];
  LK_TRY(read_exactly(file, magic, sizeof magic, "an IDX header"));
  for (int i = 0; i < LK_LENGTH(element_types); i++) {
    if (big_endian(magic, 3) == element_types[i].code) *type = &element_types[i];
  }
  if (!*type) {
    return LK_FAIL(LK_ERROR_IO, "it is not an IDX file: its magic number is 0x%08llx",
                   (unsigned long long)big_endian(magic, 4));
  }
  shape->ndim = magic[3];
  if (shape->ndim > LK_MAX_DIMS)
    return LK_FAIL(LK_ERROR_IO, "it has %d dimensions; the limit is %d", shape->ndim, LK_MAX_DIMS);
  LK_TRY(read_exactly(file, sizes, 4 * (size_t)shape->ndim, "its list of sizes"));
  for (int dim = 0; dim < shape->ndim; dim++) shape->size[dim] = (int64_t)big_endian(sizes[dim], 4);
  return LK_OK;
}

/* Decodes in place, and from the end, because elements may widen. */
static void decode(const element_type *type, lk_tensor *tensor) {
  uint8_t *data = lk_tensor_data(tensor);
  if (type->dtype == LK_UINT8) return;
  for (int64_t i = tensor->numel; i-- > 0;) {
    uint64_t bits = big_endian(data + i * type->bytes, type->bytes), sign = UINT64_C(1)
                                                                            << (8 * type->bytes - 1);
    if (type->bytes == 8)
      ((uint64_t *)data)[i] = bits;
    else
      ((uint32_t *)data)[i] = (uint32_t)((bits ^ sign) - sign);
  }
}

static lk_status read_tensor(gzFile file, const struct stat *about, lk_tensor **out) {
  const element_type *type = NULL;
  lk_shape shape = {0};
  int64_t numel = 0;
  LK_TRY(read_header(file, &type, &shape));
  LK_TRY(lk_shape_count(&shape, &numel));
  int64_t bytes = numel * type->bytes;
  if (S_ISREG(about->st_mode) && bytes / (gzdirect(file) ? 1 : MOST_COMPRESSION) > about->st_size) {
    return LK_FAIL(LK_ERROR_IO, "it is truncated: shape %s needs %lld bytes, but the file has %lld",
                   LK_SHAPE_TEXT(&shape), (long long)bytes, (long long)about->st_size);
  }
  LK_AUTO lk_tensor *tensor = NULL;
  LK_TRY(lk_tensor_new(&shape, type->dtype, lk_device_cpu(), &tensor));
  LK_TRY(read_exactly(file, lk_tensor_data(tensor), (size_t)bytes, "its data"));
  if (gzgetc(file) != -1)
    return LK_FAIL(LK_ERROR_IO, "it has more data than its shape %s holds", LK_SHAPE_TEXT(&shape));
  LK_TRY(lk_gzip_check(file));
  decode(type, tensor);
  return lk_tensor_move(&tensor, out);
}

lk_status lk_idx_read(const char *path, lk_tensor **out) {
  struct stat about;
  gzFile file = NULL;
  LK_EXPECT(stat(path, &about) == 0, "cannot open %s: %s", path, strerror(errno));
  LK_TRY(lk_gzip_open(path, &file));
  lk_status status = read_tensor(file, &about, out);
  gzclose(file);
  if (status != LK_OK) lk_error_prefix("cannot read %s", path);
  return status;
}
