#include "io/npz.h"

#include "device/plugin.h"
#include "io/source.h"

#include <string.h>

static lk_npz_reader registered;

void lk_npz_register(lk_npz_reader reader) { registered = reader; }

static lk_status read_arrays(const char *path, long long file_bytes, const char *only, lk_archive *out) {
  if (!registered) LK_TRY(lk_plugin_load_npz());
  size_t before = out->entry_count;
  LK_TRY(registered(path, file_bytes, only, out));
  LK_EXPECT(!only || out->entry_count > before, "it has no array '%.200s'", only);
  return LK_OK;
}

bool lk_npz_is_zip(const char *path) {
  LK_AUTO_SOURCE(file);
  char start[4];
  return lk_source_open(path, &file) == LK_OK && lk_source_read(&file, 0, start, sizeof start) == LK_OK &&
         (memcmp(start, "PK\3\4", 4) == 0 || memcmp(start, "PK\5\6", 4) == 0);
}

lk_status lk_npz_read(const char *path, const char *only, lk_archive *out) {
  LK_AUTO_SOURCE(file);
  LK_TRY(lk_source_open(path, &file));
  lk_status status = read_arrays(path, file.size, only, out);
  if (status != LK_OK) lk_error_prefix("cannot read %s", path);
  return status;
}
