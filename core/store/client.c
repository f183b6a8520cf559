/* Implements a store that is reached by socket. The process that serves it is a client too. */
#include "base/heap.h"
#include "base/threads.h"
#include "store/server.h"
#include "store/table.h"

#include <stdio.h>
#include <string.h>

/* The server's thread answers at once, whatever its script is doing. */
static const double answer_seconds = 25;

typedef struct client {
  lk_store store;
  lk_wire wire;
  lk_server *server;
} client;

static lk_status ask(lk_store *store, lk_bytes encoded, lk_bytes *value) {
  lk_wire *wire = &((client *)store)->wire;
  lk_frame answer;
  lk_wire_send(wire, LK_STORE_REQUEST, encoded);
  if (!lk_wire_receive(wire, lk_clock_now() + answer_seconds, &answer))
    return LK_FAIL(LK_ERROR_COMM, "lost %s: %s", store->name, lk_wire_problem(wire));
  LK_REQUIRE(answer.type != LK_STORE_REJECTED, "%.*s", (int)answer.body.length, answer.body.data);
  *value = answer.type == LK_STORE_PRESENT ? answer.body : (lk_bytes){0};
  return LK_OK;
}

static void close_store(lk_store *store) {
  client *self = (client *)store;
  lk_wire_close(&self->wire);
  lk_server_stop(self->server);
  free(self);
}

static lk_status reach(client *self, lk_address address, double timeout) {
  lk_store *store = &self->store;
  bool local = lk_address_is_local(&address);
  if (store->serves) {
    lk_address bound = store->is_private ? address : lk_address_widened(&address);
    LK_TRY(lk_server_start(&bound, &self->server));
    if (!local) lk_address_set_port(&address, lk_address_port(&bound));
  }
  snprintf(store->name, sizeof store->name, "the store at %s", lk_address_describe(&address).whole);
  LK_TRY(lk_listener_connect(&address, lk_clock_now() + timeout, true, &self->wire));
  self->wire.limit = LK_STORE_MAX_VALUE;
  if (local) return LK_OK;
  store->place = address;
  store->route = lk_address_of_socket(self->wire.fd);
  return LK_OK;
}

static lk_status open_at(lk_address address, bool is_private, bool serves, double timeout, lk_store **out) {
  client *self = NULL;
  LK_TRY(LK_NEW(self, 1));
  *self = (client){{ask, close_store, .serves = serves, .is_private = is_private}, LK_NO_WIRE};
  lk_status status = reach(self, address, timeout);
  if (status == LK_OK)
    *out = &self->store;
  else
    close_store(&self->store);
  return status;
}

lk_status lk_store_open_tcp(const char *host, int port, bool serves, double timeout, lk_store **out) {
  lk_address address;
  LK_REQUIRE(port >= !serves && port <= UINT16_MAX, "the port must be from 1 to %d, got %d", UINT16_MAX,
             port);
  LK_TRY(lk_address_resolve(host, port, &address));
  /* Many a host finds its own name on loopback, although others reach it by that name. */
  bool is_private = lk_address_is_loopback(&address) &&
                    (strcmp(host, "localhost") == 0 || strcmp(host, lk_address_describe(&address).host) == 0);
  return open_at(address, is_private, serves, timeout, out);
}

lk_status lk_store_open_local(const char *name, bool serves, double timeout, lk_store **out) {
  return open_at(lk_address_local(name), true, serves, timeout, out);
}
