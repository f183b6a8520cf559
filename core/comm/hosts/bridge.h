/* A rank's end of its links to the porters. In a job that never met, every function does nothing. */
#pragma once

#include "comm/hosts/protocol.h"
#include "comm/hosts/roster.h"

/* Names the network interface for links between hosts. It is PyTorch's name. */
#define LK_INTERFACE_VARIABLE "GLOO_SOCKET_IFNAME"

/* `doors` has the address of each porter that expects this rank. From now on the process announces its exit,
 * and where others may need it, first waits for them to finish. */
lk_status lk_bridge_start(const lk_roster *roster, const lk_address *doors, double deadline);
/* Tells the hosts of a board's other members about a change to this rank's row. It never blocks. */
void lk_bridge_send(const lk_board *board, lk_update type, lk_bytes update);
/* After a step. The other hosts hear of it with this rank's next post. */
void lk_bridge_note_trail(const lk_trail *trail);
/* Tells the whole job why this rank has failed, once its `blames` is set. Only the first report counts. */
void lk_bridge_report_failure(const char *report);
/* The address by which the other hosts know this one. */
lk_address lk_bridge_address(void);
