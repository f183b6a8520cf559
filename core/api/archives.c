/* Safetensors files. A public lk_archive is an internal one on the heap. */
#include "api/api.h"

#include "io/safetensors.h"
#include "tensor/claim.h"

#include <string.h>

static const lk_archive *contents_of(const lk_api_archive *archive) { return (const lk_archive *)archive; }

static lk_tensor *find(const lk_archive *archive, const char *name) {
  for (size_t i = 0; i < archive->entry_count; i++) {
    if (strcmp(archive->entries[i].name, name) == 0) return archive->entries[i].tensor;
  }
  return NULL;
}

lk_api_status lk_api_archive_save(const char *path, const lk_api_tensor_list *tensors,
                                  const char *const *names) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(path);
  LK_REQUIRE_GIVEN(names);
  lk_tensor_list list;
  __attribute__((cleanup(lk_archive_clear))) lk_archive archive = {0};
  LK_TRY(lk_import_list(tensors, "tensor", &list));
  for (int64_t i = 0; i < list.count; i++) {
    LK_REQUIRE(names[i], "the name of tensor %lld is NULL", lk_ordinal(i));
    LK_REQUIRE(!find(&archive, names[i]), "two tensors are named \"%s\"", names[i]);
    LK_TRY(lk_claims_check_read(list.items[i]));
    LK_TRY(lk_archive_add(&archive, names[i], list.items[i]));
  }
  return lk_safetensors_save(path, &archive);
}

lk_api_status lk_api_archive_load(const char *path, lk_device *device, lk_api_archive **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(path);
  LK_REQUIRE_GIVEN(device);
  LK_REQUIRE_GIVEN(out);
  lk_archive *archive = NULL;
  LK_TRY(LK_NEW(archive, 1));
  lk_status status = lk_safetensors_load(path, device, archive);
  if (status == LK_OK)
    *out = (lk_api_archive *)archive;
  else
    free(archive);
  return status;
}

lk_api_status lk_api_archive_get(const lk_api_archive *archive, const char *name, lk_tensor **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(archive);
  LK_REQUIRE_GIVEN(name);
  LK_REQUIRE_GIVEN(out);
  lk_tensor *tensor = find(contents_of(archive), name);
  LK_REQUIRE(tensor, "the archive has no tensor named \"%s\"", name);
  return lk_tensor_share(tensor, out);
}

int64_t lk_api_archive_count(const lk_api_archive *archive) {
  return archive ? (int64_t)contents_of(archive)->entry_count : -1;
}

const char *lk_api_archive_name(const lk_api_archive *archive, int64_t index) {
  return index >= 0 && index < lk_api_archive_count(archive) ? contents_of(archive)->entries[index].name
                                                             : NULL;
}

static void destroy(void *archive) {
  lk_archive_clear(archive);
  free(archive);
}

void lk_api_archive_free(lk_api_archive *archive) { lk_gate_release(destroy, archive); }
