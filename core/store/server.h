/* The server is the thread that holds the keys of a store that is reached by socket. */
#pragma once

#include "net/listener.h"

/* A client sends a frame of the first type, and waits for one of the others. */
enum { LK_STORE_REQUEST, LK_STORE_PRESENT, LK_STORE_ABSENT, LK_STORE_REJECTED };

typedef struct lk_server lk_server;

/* A port of 0 is replaced with the one that was chosen. */
lk_status lk_server_start(lk_address *address, lk_server **out);
/* Gives the clients a moment to hang up. The port is free when it returns. */
void lk_server_stop(lk_server *server);
