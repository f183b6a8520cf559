#include "io/tokens.h"

#include "base/heap.h"
#include "io/mapping.h"
#include "io/npy_header.h"
#include "io/signature.h"
#include "io/stored.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <stdio.h>
#include <string.h>

struct lk_token_file {
  lk_mapping mapping;
  char *path;
  const lk_stored_type *type;
  long long start, length; /* in bytes, and in tokens */
};

/* Opening */

/* llm.c's header is 256 int32s: a magic number, a version, the number of tokens, and zeros. */
enum { LLMC_HEADER_BYTES = 1024, LLMC_UINT16 = 20240520, LLMC_UINT32 = 20240801 };

static lk_status read_npy_header(lk_token_file *file) {
  lk_npy_header header = {0};
  LK_TRY(lk_npy_read_header(&file->mapping.file, &header));
  file->type = strchr("iu", header.type[0]) ? lk_stored_from_npy(header.type) : NULL;
  LK_EXPECT(file->type && !header.big_endian && header.shape.ndim == 1,
            "its array is '%s%s' of shape %s, but tokens are little-endian integers in one dimension",
            header.big_endian ? ">" : "", header.type, LK_SHAPE_TEXT(&header.shape));
  file->start = header.data_start;
  return lk_npy_check_size(&file->mapping.file, &header, file->type->bytes);
}

static lk_status read_any_header(lk_token_file *file) {
  const lk_source *source = &file->mapping.file;
  uint32_t words[LK_SIGNATURE_BYTES / sizeof(uint32_t)] = {0};
  size_t present = (size_t)LK_MIN(source->size, (long long)sizeof words);
  LK_TRY(lk_source_read(source, 0, words, present));
  LK_TRY(lk_signature_refuse_wrapped(words, present));
  if (memcmp(words, LK_NPY_MAGIC, strlen(LK_NPY_MAGIC)) == 0) return read_npy_header(file);
  if (words[0] != LLMC_UINT16 && words[0] != LLMC_UINT32) return LK_OK;
  file->type = lk_stored_from_npy(words[0] == LLMC_UINT16 ? "u2" : "u4");
  file->start = LLMC_HEADER_BYTES;
  long long needed = file->start + (long long)words[2] * file->type->bytes;
  LK_EXPECT(needed == source->size,
            "its llm.c header counts %u tokens, which need %lld bytes, but it has %lld", words[2], needed,
            source->size);
  return LK_OK;
}

static lk_status map_tokens(lk_token_file *file, const lk_stored_type *given) {
  file->type = given;
  LK_TRY(read_any_header(file));
  LK_EXPECT(file->type, "it has no header that says how wide a token is; give dtype, such as \"uint16\"");
  LK_EXPECT(!given || given == file->type, "its header says %s, not %s", file->type->name, given->name);
  long long bytes = file->mapping.file.size - file->start;
  LK_EXPECT(bytes % file->type->bytes == 0, "its %lld bytes are not a whole number of %s tokens", bytes,
            file->type->name);
  file->length = bytes / file->type->bytes;
  return lk_mapping_start(&file->mapping);
}

static lk_status open_tokens(lk_token_file *file, const char *path, const lk_stored_type *given) {
  LK_TRY(lk_source_open(path, &file->mapping.file));
  LK_TRY(lk_heap_copy_string(path, &file->path));
  lk_status status = map_tokens(file, given);
  if (status != LK_OK) lk_error_prefix("cannot read %s", path);
  return status;
}

lk_status lk_token_file_open(const char *path, int width, lk_token_file **out) {
  char code[24];
  snprintf(code, sizeof code, "%c%lld", width < 0 ? 'i' : 'u', llabs(width));
  const lk_stored_type *given = lk_stored_from_npy(code);
  LK_REQUIRE(given || width == 0, "a token has 1, 2, 4 or 8 bytes, not %lld", llabs(width));
  lk_token_file *file = NULL;
  LK_TRY(LK_NEW(file, 1));
  lk_status status = open_tokens(file, path, given);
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
  const lk_stored_type *type = asked->file->type;
  int width = type->bytes;
  int64_t *to = asked->tokens;
  for (int64_t window = 0; window < asked->count; window++) {
    const uint8_t *from = asked->file->mapping.bytes + asked->file->start + asked->starts[window] * width;
    for (int64_t i = 0; i < asked->length; i++, from += width) *to++ = lk_stored_integer(type, from);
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
  if (status == LK_OK && file->type == lk_stored_from_npy("u8")) /* they may be too large for int64 */
    status = lk_stored_decode(file->type, false, lk_tensor_data(tokens), tokens->numel);
  if (status == LK_OK) return lk_tensor_move(&tokens, out);
  lk_error_prefix("cannot read %s", file->path);
  return status;
}
