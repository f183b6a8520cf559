/* A listening socket that admits only those who know the job's secret. Each side answers the other's random
 * challenge with an HMAC, so the secret itself never travels. Until then a visitor gets a few bytes of memory
 * and a few seconds, and holds up nobody. */
#pragma once

#include "net/secret.h"
#include "net/wire.h"

#include <poll.h>

enum { LK_DOOR_SOCKETS = 65 }; /* the listener and its visitors */

typedef struct lk_door lk_door;

/* A port of 0 is replaced with the one that was chosen. */
lk_status lk_door_open(lk_address *address, lk_door **out);
void lk_door_close(lk_door *door);
/* Lists the sockets to poll, and returns how many. */
int lk_door_watch(const lk_door *door, struct pollfd *sockets);
/* Never blocks. Call it until it is false, whenever poll returns and at least once a second. The wire's
 * limit is the caller's to set. */
bool lk_door_admit(lk_door *door, lk_wire *out);

/* How many visitors the doors of this process have turned away for having another secret. */
int lk_door_refusals(void);

/* Tries until the deadline. Unless `may_open_later`, it gives up on finding that nobody listens. */
lk_status lk_door_knock(const lk_address *address, double deadline, bool may_open_later, lk_wire *out);
