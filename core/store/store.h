/* Stores: keys and values that several processes share, and through which ranks find each other. */
#pragma once

#include "net/wire.h"

enum { LK_STORE_MAX_KEY = 1 << 12, LK_STORE_MAX_VALUE = 8 << 20 };

/* Set once ranks have begun to meet in a store. A file that has it goes with the last process that uses it,
 * and is stale if it outlives them. */
#define LK_STORE_JOB_KEY "lockstep/job"

typedef struct lk_store lk_store;

lk_status lk_store_open_file(const char *path, lk_store **out);
/* With `serves`, this process also holds the keys, until it closes the store. It listens on loopback alone if
 * `host` plainly says so, and otherwise on every interface. The others wait for it to start. */
lk_status lk_store_open_tcp(const char *host, int port, bool serves, double timeout, lk_store **out);
/* The same for processes of one host, with no port. */
lk_status lk_store_open_local(const char *name, bool serves, double timeout, lk_store **out);
void lk_store_close(lk_store *store);

typedef enum lk_store_verb {
  LK_STORE_GET,
  LK_STORE_SET,
  LK_STORE_ADD,         /* values are integers in decimal, and an absent one is 0 */
  LK_STORE_COMPARE_SET, /* sets a key that holds `expected`, or is absent while that is empty */
  LK_STORE_DELETE,
  LK_STORE_COUNT, /* the number of keys, in decimal */
} lk_store_verb;

typedef struct lk_store_request {
  lk_store_verb verb;
  lk_bytes key, value, expected;
} lk_store_request;

/* One atomic step. `value` is what the key holds afterwards (or held, if it was deleted), and lasts until the
 * store's next call. Its data is NULL if the key is absent. */
lk_status lk_store_ask(lk_store *store, const lk_store_request *request, lk_bytes *value);
/* Gets a key as soon as it is there. At the deadline it is absent. */
lk_status lk_store_await(lk_store *store, lk_bytes key, double deadline, lk_bytes *value);

/* For the kinds of store. Each starts with this. */
struct lk_store {
  lk_status (*ask)(lk_store *store, lk_bytes encoded, lk_bytes *value);
  void (*close)(lk_store *store);
  char name[512];   /* for messages: "the store file /tmp/a" */
  bool disposable;  /* its file goes with the last process that uses it, even if no ranks meet there */
  bool serves;      /* it ends with this process */
  bool is_private;  /* only this host can reach it */
  lk_address place; /* of a TCP store; otherwise of length 0 */
  lk_address route; /* the address from which this process reaches that */
};
