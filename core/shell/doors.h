/* Where the ranks of a job listen for a prompt. It belongs to the port's thread. */
#pragma once

#include "comm/survey.h"
#include "net/door.h"

enum { LK_SHELL_SOCKETS = 2 * LK_DOOR_SOCKETS };

lk_status lk_doors_open(void);
/* Tells the other ranks of this one's doors, once there are any, and opens the one for other hosts. */
void lk_doors_announce(const lk_survey *survey);
int lk_doors_watch(struct pollfd *sockets);
bool lk_doors_admit(lk_wire *out);
/* This rank's number, and then a line for each rank: "local NAME", "remote HOST PORT", "closed" on another
 * host of a job with no token, "ended" and how if that is known, or "unknown" if it has yet to say. */
void lk_doors_describe(const lk_survey *survey, lk_text *text);
