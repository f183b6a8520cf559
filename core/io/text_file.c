#include "io/text_file.h"

#include "base/heap.h"
#include "io/gzip.h"
#include "io/signature.h"
#include "io/source.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>

enum { PIECE = 1 << 16 };

static lk_status read_all(gzFile file, char **bytes, size_t *length) {
  for (size_t capacity = 0, got = PIECE; got == PIECE; *length += got) {
    LK_TRY(LK_RESERVE(*bytes, capacity, *length + PIECE));
    got = gzfread(*bytes + *length, 1, PIECE, file);
    if (*length == 0 && lk_signature_refuse_wrapped(*bytes, got) != LK_OK) {
      lk_error_prefix("it is not text");
      return LK_ERROR_IO;
    }
  }
  return lk_gzip_check(file);
}

static lk_status from_utf16(char **bytes, size_t *length) {
  size_t unread = *length, capacity = *length / 2 * 3, room = capacity;
  LK_AUTO_FREE char *text = NULL;
  LK_TRY(LK_NEW(text, capacity));
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  LK_EXPECT((intptr_t)converter != -1,
            "it is UTF-16, which this system's iconv cannot convert; save it as UTF-8");
  iconv(converter, &(char *){*bytes}, &unread, &(char *){text}, &room);
  iconv_close(converter);
  LK_EXPECT(unread == 0, "it begins as UTF-16, but is not from its byte %zu", *length - unread + 1);
  char *original = *bytes;
  *bytes = text;
  *length = capacity - room;
  text = original;
  return LK_OK;
}

static lk_status read_text(gzFile file, char **text, size_t *length) {
  LK_TRY(read_all(file, text, length));
  if (*length >= 2 && (memcmp(*text, "\xff\xfe", 2) == 0 || memcmp(*text, "\xfe\xff", 2) == 0))
    return from_utf16(text, length);
  if (*length >= 3 && memcmp(*text, "\xef\xbb\xbf", 3) == 0) memmove(*text, *text + 3, *length -= 3);
  return LK_OK;
}

lk_status lk_text_file_read(const char *path, char **text, size_t *length) {
  gzFile file = NULL;
  LK_TRY(lk_gzip_open(path, &file));
  LK_AUTO_FREE char *bytes = NULL;
  *length = 0;
  lk_status status = read_text(file, &bytes, length);
  gzclose(file);
  if (status != LK_OK) {
    lk_error_prefix("cannot read %s", path);
    return status;
  }
  *text = bytes;
  bytes = NULL;
  return LK_OK;
}
