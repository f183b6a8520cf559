#include "rendezvous/sources.h"

#include "base/hash.h"
#include "base/heap.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct module {
  uint64_t name_digest;
  lk_source source;
} module;

static lk_source script;
static lk_store *shared_store;
static int own_rank;
static module *waiting;
static size_t waiting_count, waiting_capacity;

static lk_source read_source(const char *path) {
  lk_source source = {0};
  size_t length = strlen(path), shown = LK_MIN(length, sizeof source.path - 1);
  memcpy(source.path, path + length - shown, shown);
  struct stat kind;
  FILE *file = stat(path, &kind) == 0 && S_ISREG(kind.st_mode) ? fopen(path, "re") : NULL;
  if (!file) return source;
  source.digest = LK_HASH_START;
  char bytes[4096];
  while (!feof(file) && !ferror(file))
    source.digest = lk_hash_add(source.digest, bytes, fread(bytes, 1, sizeof bytes, file));
  fclose(file);
  return source;
}

void lk_sources_set_script(const char *path) { script = read_source(path); }

const lk_source *lk_sources_script(void) { return &script; }

lk_status lk_sources_differ(const char *what, lk_source_holder first, lk_source_holder second) {
  lk_source_holder *both[] = {&first, &second};
  for (int i = 0; i < LK_LENGTH(both); i++) {
    lk_make_printable(both[i]->host_name, sizeof both[i]->host_name);
    lk_make_printable(both[i]->source.path, sizeof both[i]->source.path);
  }
  return LK_FAIL(
      LK_ERROR_COMM,
      "the ranks run different scripts: %s of rank %d on %s, %s, differs from that of rank %d on %s, "
      "%s. Give every host the same files or, if they are meant to differ, pass --different-scripts to "
      "lockstep on each",
      what, second.rank, second.host_name, second.source.path, first.rank, first.host_name,
      first.source.path);
}

static lk_status compare(const module *own) {
  char key[48];
  int length = snprintf(key, sizeof key, "lockstep/module/%016llx", (unsigned long long)own->name_digest);
  lk_source_holder self = {.rank = own_rank, .source = own->source}, first;
  gethostname(self.host_name, sizeof self.host_name - 1);
  lk_store_request request = {LK_STORE_COMPARE_SET, {key, (size_t)length}, LK_BYTES_OF(self)};
  lk_bytes value;
  /* The store fails only when rank 0 has ended, and that has a better report than this could give. */
  if (lk_store_ask(shared_store, &request, &value) != LK_OK) return LK_OK;
  LK_REQUIRE(lk_bytes_read(value, &first, sizeof first), "%s holds a damaged record", shared_store->name);
  return first.source.digest == own->source.digest ? LK_OK : lk_sources_differ("a module", first, self);
}

lk_status lk_sources_add_module(const char *name, const char *path) {
  module own = {lk_hash_add(LK_HASH_START, name, strlen(name)), read_source(path)};
  if (!own.source.digest) return LK_OK;
  if (shared_store) return compare(&own);
  for (size_t i = 0; i < waiting_count; i++) {
    if (waiting[i].name_digest == own.name_digest) return LK_OK;
  }
  LK_TRY(LK_RESERVE(waiting, waiting_capacity, waiting_count + 1));
  waiting[waiting_count++] = own;
  return LK_OK;
}

lk_status lk_sources_share(lk_store *store, int rank) {
  shared_store = store;
  own_rank = rank;
  for (size_t i = 0; i < waiting_count; i++) LK_TRY(compare(&waiting[i]));
  return LK_OK;
}

void lk_sources_forget_store(void) { shared_store = NULL; }
