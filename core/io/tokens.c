#include "io/tokens.h"

#include "base/heap.h"
#include "io/mapping.h"
#include "io/npy_header.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <string.h>

struct lk_token_file {
  lk_mapping mapping;
  char *path;
  int width;
  long long start, length; /* in bytes, and in tokens */
};

/* Opening */

/* llm.c's header is 256 int32s: a magic number, a version, the number of tokens, and zeros. */
enum { LLMC_HEADER_BYTES = 1024, LLMC_UINT16 = 20240520, LLMC_UINT32 = 20240801 };

static lk_status read_npy_header(lk_token_file *file) {
  lk_npy_header header = {0};
  LK_TRY(lk_npy_read_header(&file->mapping.file, &header));
  file->width = strcmp(header.type, "u2") == 0 ? 2 : strcmp(header.type, "u4") == 0 ? 4 : 0;
  LK_EXPECT(file->width && !header.big_endian && header.shape.ndim == 1,
            "its array is '%s%s' of shape %s, but tokens are little-endian uint16 or uint32 in one dimension",
            header.big_endian ? ">" : "", header.type, LK_SHAPE_TEXT(&header.shape));
  file->start = header.data_start;
  return lk_npy_check_size(&file->mapping.file, &header, file->width);
}

static lk_status read_any_header(lk_token_file *file) {
  const lk_source *source = &file->mapping.file;
  uint32_t words[3] = {0};
  LK_TRY(lk_source_read(source, 0, words, (size_t)LK_MIN(source->size, (long long)sizeof words)));
  if (memcmp(words, LK_NPY_MAGIC, strlen(LK_NPY_MAGIC)) == 0) return read_npy_header(file);
  if (words[0] != LLMC_UINT16 && words[0] != LLMC_UINT32) return LK_OK;
  file->width = words[0] == LLMC_UINT16 ? 2 : 4;
  file->start = LLMC_HEADER_BYTES;
  long long needed = file->start + (long long)words[2] * file->width;
  LK_EXPECT(needed == source->size,
            "its llm.c header counts %u tokens, which need %lld bytes, but it has %lld", words[2], needed,
            source->size);
  return LK_OK;
}

static lk_status map_tokens(lk_token_file *file, int width) {
  file->width = width;
  LK_TRY(read_any_header(file));
  LK_EXPECT(file->width,
            "it has no header that says how wide a token is; give dtype \"uint16\" or \"uint32\"");
  LK_EXPECT(!width || width == file->width, "its header says uint%d, not uint%d", 8 * file->width, 8 * width);
  long long bytes = file->mapping.file.size - file->start;
  LK_EXPECT(bytes % file->width == 0, "its %lld bytes are not a whole number of uint%d tokens", bytes,
            8 * file->width);
  file->length = bytes / file->width;
  return lk_mapping_start(&file->mapping);
}

static lk_status open_tokens(lk_token_file *file, const char *path, int width) {
  LK_TRY(lk_source_open(path, &file->mapping.file));
  LK_TRY(lk_heap_copy_string(path, &file->path));
  lk_status status = map_tokens(file, width);
  if (status != LK_OK) lk_error_prefix("cannot read %s", path);
  return status;
}

lk_status lk_token_file_open(const char *path, int width, lk_token_file **out) {
  LK_REQUIRE(width == 0 || width == 2 || width == 4, "a token has 2 or 4 bytes, not %d", width);
  lk_token_file *file = NULL;
  LK_TRY(LK_NEW(file, 1));
  lk_status status = open_tokens(file, path, width);
  if (status == LK_OK)
    *out = file;
  else
    lk_token_file_close(file);
  return status;
}

void lk_token_file_close(lk_token_file *file) {
  if (!file) return;
  lk_mapping_end(&file->mapping);
  free(file->path);
  free(file);
}

int64_t lk_token_file_length(const lk_token_file *file) { return file->length; }

/* Reading */

typedef struct request {
  const lk_token_file *file;
  const int64_t *starts;
  int64_t count, length;
  int64_t *tokens;
} request;

static void copy_windows(void *data) {
  const request *asked = data;
  int width = asked->file->width;
  int64_t *to = asked->tokens;
  for (int64_t window = 0; window < asked->count; window++) {
    const uint8_t *from = asked->file->mapping.bytes + asked->file->start + asked->starts[window] * width;
    for (int64_t i = 0; i < asked->length; i++, from += width)
      *to++ = from[0] | from[1] << 8 | (width == 4 ? from[2] << 16 | (int64_t)from[3] << 24 : 0);
  }
}

lk_status lk_token_file_windows(lk_token_file *file, lk_tensor *starts, int64_t length, lk_tensor **out) {
  LK_REQUIRE(starts->dtype == LK_INT64 || starts->dtype == LK_INT32,
             "the starts must be int64 or int32, got %s", lk_dtype_name(starts->dtype));
  LK_REQUIRE(length >= 0, "the length cannot be negative, got %lld", (long long)length);
  LK_AUTO lk_tensor *places = NULL, *tokens = NULL;
  LK_TRY(lk_tensor_duplicate(starts, LK_INT64, lk_device_cpu(), &places));
  request asked = {file, places->numel ? lk_tensor_data(places) : NULL, places->numel, length, NULL};
  for (int64_t i = 0; i < asked.count; i++) {
    LK_REQUIRE(asked.starts[i] >= 0 && asked.starts[i] <= file->length - length,
               "%lld tokens from offset %lld do not fit in the %lld of %s", (long long)length,
               (long long)asked.starts[i], file->length, file->path);
  }
  lk_shape shape = places->layout.shape;
  LK_TRY(lk_shape_insert(&shape, shape.ndim, length));
  LK_TRY(lk_tensor_new(&shape, LK_INT64, lk_device_cpu(), &tokens));
  if (tokens->numel == 0) return lk_tensor_move(&tokens, out);
  asked.tokens = lk_tensor_data(tokens);
  lk_status status = lk_mapping_use(&file->mapping, copy_windows, &asked);
  if (status == LK_OK) return lk_tensor_move(&tokens, out);
  lk_error_prefix("cannot read %s", file->path);
  return status;
}
