/* The bridge is a rank's end of its links to the host leaders. It sends them the rank's posts, status and
 * end. */
#pragma once

#include "comm/observer.h"
#include "rendezvous/peer_table.h"
#include "rendezvous/protocol.h"

/* This variable names the network interface for links between hosts. PyTorch uses the same name. */
#define LK_INTERFACE_VARIABLE "GLOO_SOCKET_IFNAME"

/* Connects to each leader that expects this rank, at its address in `listeners`. From then on the process
 * announces its exit, and stays until the others have finished if they may need it. */
lk_status lk_bridge_start(const lk_peer_table *peers, const lk_address *listeners, double deadline);
/* This is comm's observer of rows. It sends the changes of this rank's own row. */
void lk_bridge_row_changed(const lk_board *board, lk_row_change change, uint64_t number);
/* Sends an update to the other hosts that have members of the board. It never blocks. */
void lk_bridge_send(const lk_board *board, lk_update type, lk_bytes update);
/* Call this after an optimizer step. The other hosts learn of the step with this rank's next post. */
void lk_bridge_note_trail(const lk_trail *trail);
/* Tells the whole job why this rank has failed. Set its `blames` first. Only the first report counts, and
 * without a rendezvous none does. */
void lk_bridge_report_failure(const char *report);
/* Returns the address by which the other hosts know this one. Its length is 0 in a job on one host. */
lk_address lk_bridge_address(void);
