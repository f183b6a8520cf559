/* The header is a Python literal, such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }. */
#include "io/npy_header.h"

#include "base/heap.h"
#include "io/signature.h"

#include <stdio.h>
#include <string.h>

enum { MAGIC_BYTES = sizeof LK_NPY_MAGIC - 1, MOST_HEADER = 1 << 20 };
enum { DESCR = 1, FORTRAN_ORDER = 2, SHAPE = 4 };

/* Each of these reads from `*at`, in a text that ends in a NUL. */

static bool take(const char **at, const char *word) {
  *at += strspn(*at, " \t\r\n");
  bool found = strncmp(*at, word, strlen(word)) == 0;
  *at += found ? strlen(word) : 0;
  return found;
}

static bool take_string(const char **at, char *out, size_t capacity) {
  if (!take(at, "'") && !take(at, "\"")) return false;
  const char *end = strchr(*at, (*at)[-1]);
  if (!end) return false;
  snprintf(out, capacity, "%.*s", (int)(end - *at), *at);
  *at = end + 1;
  return true;
}

static lk_status read_type(const char **at, lk_npy_header *out) {
  char text[sizeof out->type] = "";
  LK_EXPECT(!take(at, "["), "it holds records with named fields; save each field as an array of its own");
  LK_EXPECT(take_string(at, text, sizeof text), "its header's descr is not a string");
  out->big_endian = text[0] == '>';
  snprintf(out->type, sizeof out->type, "%s", text + (text[0] && strchr("<>|=", text[0])));
  return LK_OK;
}

static lk_status read_order(const char **at, lk_npy_header *out) {
  out->fortran_order = take(at, "True");
  LK_EXPECT(out->fortran_order || take(at, "False"), "its header's fortran_order is neither True nor False");
  return LK_OK;
}

static lk_status read_shape(const char **at, lk_shape *out) {
  bool open = take(at, "(");
  while (!take(at, ")") || !open) {
    size_t digits = strspn(*at, "0123456789");
    LK_EXPECT(open && digits > 0 && digits < 19, "its header's shape is not a tuple of sizes");
    LK_EXPECT(out->ndim < LK_MAX_DIMS, "it has more than the limit of %d dimensions", LK_MAX_DIMS);
    out->size[out->ndim++] = strtoll(*at, NULL, 10);
    *at += digits;
    take(at, "L"); /* as Python 2 wrote */
    if (take(at, ",")) continue;
    LK_EXPECT(take(at, ")"), "its header's shape is not a tuple of sizes");
    break;
  }
  return LK_OK;
}

static lk_status read_fields(const char *text, size_t length, lk_npy_header *out) {
  const char *at = text;
  int seen = 0;
  LK_EXPECT(take(&at, "{"), "its header is not a dictionary");
  for (bool more = true; !take(&at, "}"); more = take(&at, ",")) {
    char key[32];
    LK_EXPECT(more && take_string(&at, key, sizeof key) && take(&at, ":"),
              "its header is malformed, at its byte %td", at - text + 1);
    int field = strcmp(key, "descr") == 0           ? DESCR
                : strcmp(key, "fortran_order") == 0 ? FORTRAN_ORDER
                : strcmp(key, "shape") == 0         ? SHAPE
                                                    : 0;
    LK_EXPECT(field && !(seen & field), "its header has %s key '%s'", field ? "a second" : "the unknown",
              key);
    seen |= field;
    LK_TRY(field == DESCR   ? read_type(&at, out)
           : field == SHAPE ? read_shape(&at, &out->shape)
                            : read_order(&at, out));
  }
  LK_EXPECT(seen == (DESCR | FORTRAN_ORDER | SHAPE),
            "its header lacks one of descr, fortran_order and shape");
  LK_EXPECT(take(&at, "") && at == text + length, "its header has more after the dictionary");
  return LK_OK;
}

lk_status lk_npy_read_header(const lk_source *file, lk_npy_header *out) {
  uint8_t start[LK_SIGNATURE_BYTES] = {0};
  size_t present = (size_t)LK_MIN(file->size, MAGIC_BYTES + 2);
  LK_TRY(lk_source_read(file, 0, start, present));
  if (memcmp(start, LK_NPY_MAGIC, LK_MIN(present, MAGIC_BYTES)) != 0) {
    size_t known = (size_t)LK_MIN(file->size, LK_SIGNATURE_BYTES);
    LK_TRY(lk_source_read(file, (long long)present, start + present, known - present));
    LK_TRY(lk_signature_refuse_wrapped(start, known));
    return LK_FAIL(LK_ERROR_IO, "it is not an .npy file");
  }
  LK_EXPECT(file->size >= MAGIC_BYTES + 6, "it is truncated: it has only %lld bytes", file->size);
  int major = start[MAGIC_BYTES], minor = start[MAGIC_BYTES + 1];
  LK_EXPECT(major >= 1 && major <= 3 && minor == 0, "its version %d.%d is not 1.0, 2.0 or 3.0", major, minor);

  uint32_t length = 0;
  int length_bytes = major == 1 ? 2 : 4, text_start = MAGIC_BYTES + 2 + length_bytes;
  LK_TRY(lk_source_read(file, MAGIC_BYTES + 2, &length, (size_t)length_bytes));
  *out = (lk_npy_header){.data_start = (long long)text_start + length};
  LK_EXPECT(out->data_start <= file->size,
            "it is truncated: its header needs %lld bytes, but the file has %lld", out->data_start,
            file->size);
  LK_EXPECT(length <= MOST_HEADER, "its header of %u bytes is too large; the limit is %d", length,
            MOST_HEADER);
  LK_AUTO_FREE char *text = NULL;
  LK_TRY(LK_NEW(text, length + 1));
  LK_TRY(lk_source_read(file, text_start, text, length));
  return read_fields(text, length, out);
}

lk_status lk_npy_check_size(const lk_source *file, const lk_npy_header *header, int element_bytes) {
  int64_t numel = 0;
  LK_TRY(lk_shape_count(&header->shape, &numel));
  long long needed = numel * element_bytes, present = file->size - header->data_start;
  LK_EXPECT(needed == present, "%s: shape %s needs %lld bytes of data, but the file has %lld",
            needed > present ? "it is truncated" : "it holds more than one array's data",
            LK_SHAPE_TEXT(&header->shape), needed, present);
  return LK_OK;
}
