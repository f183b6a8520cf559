/* Reads the members of an .npz file through libzip. */
#include "device/plugin.h"
#include "io/npy_header.h"
#include "io/npz.h"

#include <stdio.h>
#include <string.h>
#include <zip.h>

enum { MOST_COMPRESSION = 1032, MOST_NAME = 1024 }; /* the first is deflate's limit */

#define SUFFIX ".npy"

/* A member of the archive, as a source. */
typedef struct member {
  zip_file_t *file;
  long long position;
} member;

static void close_member(member *open) {
  if (open->file) zip_fclose(open->file);
}

static lk_status read_member(void *context, long long offset, void *buffer, size_t bytes) {
  member *from = context;
  LK_REQUIRE(offset == from->position, "a member of a zip archive is read in order");
  zip_int64_t count = zip_fread(from->file, buffer, bytes);
  LK_EXPECT(count >= 0, "its data is damaged: %s", zip_file_strerror(from->file));
  LK_EXPECT((size_t)count == bytes, "its data is truncated");
  from->position += count;
  return LK_OK;
}

static lk_status add_array(zip_t *zip, const zip_stat_t *about, const char *name, lk_archive *out) {
  __attribute__((cleanup(close_member))) member from = {zip_fopen_index(zip, about->index, 0), 0};
  LK_EXPECT(from.file, "it cannot be unpacked: %s", zip_strerror(zip));
  lk_source source = {.fd = -1, .size = (long long)about->size, .read = read_member, .context = &from};
  LK_AUTO lk_tensor *tensor = NULL;
  LK_TRY(lk_npy_read_source(&source, &tensor));
  /* libzip compares the checksum when a read reaches the end. */
  LK_EXPECT(zip_fread(from.file, &(char){0}, 1) == 0, "its data is damaged: %s",
            zip_file_strerror(from.file));
  return lk_archive_add(out, name, tensor);
}

/* `room` is the most that the file could unpack to. It keeps a false size from being allocated. */
static lk_status add_member(zip_t *zip, zip_uint64_t index, const char *only, zip_uint64_t *room,
                            lk_archive *out) {
  zip_stat_t about;
  LK_EXPECT(zip_stat_index(zip, index, 0, &about) == 0, "its list of arrays is damaged: %s",
            zip_strerror(zip));
  LK_EXPECT(
      !strstr(about.name, "/data.pkl"),
      "it is not a safetensors file or an .npz file, and looks like a zip archive, as torch.save writes; "
      "convert it with safetensors.torch.save_file");
  size_t length = strlen(about.name), stem = length - strlen(SUFFIX);
  LK_EXPECT(length >= strlen(SUFFIX) && length < MOST_NAME && strcmp(about.name + stem, SUFFIX) == 0,
            "it is a zip archive, but not an .npz file: it holds '%.200s'", about.name);
  char name[MOST_NAME];
  snprintf(name, sizeof name, "%.*s", (int)stem, about.name);
  if (only && strcmp(name, only) != 0) return LK_OK;
  LK_EXPECT(about.size <= *room, "it is truncated: array '%.200s' claims %llu bytes", name,
            (unsigned long long)about.size);
  *room -= about.size;
  lk_status status = add_array(zip, &about, name, out);
  if (status != LK_OK) lk_error_prefix("array '%.200s'", name);
  return status;
}

static lk_status read_arrays(const char *path, long long file_bytes, const char *only, lk_archive *out) {
  int code = 0;
  zip_t *zip = zip_open(path, ZIP_RDONLY, &code);
  LK_EXPECT(zip,
            "it is not a safetensors file or an .npz file, or is truncated: it lacks the list that ends a "
            "zip archive, as numpy.savez and torch.save write");
  zip_uint64_t room = (zip_uint64_t)file_bytes * MOST_COMPRESSION;
  lk_status status = LK_OK;
  for (zip_int64_t i = 0; status == LK_OK && i < zip_get_num_entries(zip, 0); i++)
    status = add_member(zip, (zip_uint64_t)i, only, &room, out);
  zip_discard(zip);
  return status;
}

lk_status lk_plugin_start_v3(void) {
  lk_npz_register(read_arrays);
  return LK_OK;
}
