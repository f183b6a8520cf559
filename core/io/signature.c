#include "io/signature.h"

#include "io/source.h"

#include <stdbool.h>
#include <string.h>

/* Each signature is long enough that real text and token ids do not begin with it. */
static const struct {
  size_t offset;
  const char *bytes, *what;
} signatures[] = {
    {0, "version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
    {0, "\x1f\x8b\x08", "gzipped; unpack it first"},
    {0, "PK\3\4", "a zip archive, such as a workbook or an .npz file; export or unpack the data first"},
    {0,
     "\xfd"
     "7zXZ",
     "compressed with xz; unpack it first"},
    {0, "\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
    {4, "1AY&SY", "compressed with bzip2; unpack it first"},
    {0, "7z\xbc\xaf\x27\x1c", "a 7-Zip archive; unpack it first"},
    {0, "PAR1\x15", "a Parquet file; export its data first"},
};

/* Looks for POSIX's mark and GNU's, each of which has a NUL in it. */
static bool is_tar(const char *start, size_t bytes) {
  enum { AT = 257, LENGTH = 8 };
  return bytes >= AT + LENGTH &&
         (memcmp(start + AT, "ustar\00000", LENGTH) == 0 || memcmp(start + AT, "ustar  ", LENGTH) == 0);
}

lk_status lk_signature_refuse_wrapped(const void *start, size_t bytes) {
  LK_EXPECT(!is_tar(start, bytes), "it is a tar archive; unpack it first");
  for (int i = 0; i < LK_LENGTH(signatures); i++) {
    size_t offset = signatures[i].offset, length = strlen(signatures[i].bytes);
    LK_EXPECT(bytes < offset + length ||
                  memcmp((const char *)start + offset, signatures[i].bytes, length) != 0,
              "it is %s", signatures[i].what);
  }
  return LK_OK;
}
