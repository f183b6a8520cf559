/* A table holds a store's keys in memory. Requests reach it encoded, from a socket or from a file that logs
 * them. */
#pragma once

#include "store/store.h"

enum { LK_MAX_REQUEST_BYTES = 64 + LK_STORE_MAX_KEY + 2 * LK_STORE_MAX_VALUE };

typedef struct lk_table {
  void *root;
  size_t count, bytes;
  struct lk_entry *deleted; /* A deleted entry is kept while its value may be read. */
  char number[24];
} lk_table;

/* The caller must free `encoded`. */
lk_status lk_request_encode(const lk_store_request *request, char **encoded, size_t *length);

/* Applies a request. It is safe whatever bytes it is given, and a request that fails changes nothing. */
lk_status lk_table_apply(lk_table *table, lk_bytes encoded, lk_bytes *value, bool *changed);
bool lk_table_has(const lk_table *table, const char *key);
void lk_table_clear(lk_table *table);
