/* A source is a file of code that a rank runs. Each host reads its own copy, and a stale one would train
 * another model in the same job, so ranks compare digests at the rendezvous. */
#pragma once

#include "store/store.h"

typedef struct lk_source {
  uint64_t digest; /* This is a digest of its bytes, or 0 if it is not to be compared. */
  char path[120];  /* Messages show this end of its path. */
} lk_source;

/* Call this before the rendezvous. A path that is not a regular file is not compared. */
void lk_sources_set_script(const char *path);
const lk_source *lk_sources_script(void);
/* A module may be loaded at any time, and by only some ranks. It is compared with the first copy of that name
 * that any rank loaded: now, or else in `lk_sources_share`. */
lk_status lk_sources_add_module(const char *name, const char *path);
/* Compares the modules that are loaded so far. The store must stay open from then on. */
lk_status lk_sources_share(lk_store *store, int rank);

/* Call this if the rendezvous fails, before closing the store. */
void lk_sources_forget_store(void);

/* This says which rank has a source, for `lk_sources_differ`. */
typedef struct lk_source_holder {
  int32_t rank;
  char host_name[76];
  lk_source source;
} lk_source_holder;

/* Fails with a message that names both. */
lk_status lk_sources_differ(const char *what, lk_source_holder first, lk_source_holder second);
