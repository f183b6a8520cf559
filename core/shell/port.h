/* The port is a rank's end of the shell.
 *
 * Terms
 *   prompt   The process that reads typed lines. It has a wire to every rank.
 *   port     A thread in each rank that accepts the prompt, and queues its messages for the script.
 *   held     A held rank has paused its script for a prompt.
 *
 * Invariants
 *   - A rank accepts one prompt at a time. One of the same user on this host connects by a Unix socket. One
 * on another host connects by TCP, where the rank listens only if the job spans hosts and has a token.
 *   - The port's thread never runs script code. It requests a safepoint (job/safepoint.h), at which the
 *     script's own thread takes the message.
 *   - While any rank is held, no wait of the job times out or counts as a deadlock. */
#pragma once

#include "net/wire.h"

#define LK_PORT_PREFIX "lockstep-shell"

enum { LK_PORT_MAX_FRAME = 16 << 20 };

/* The prompt sends the first three kinds of frame, and the rank answers with the same kind. The port's thread
 * answers the second and third itself, so they work even if the script is deep in a C call. */
#define LK_PORT_FRAMES(X)                                                     \
  X(LK_PORT_MESSAGE, "message")     /* It is for the script, or from it. */   \
  X(LK_PORT_LISTENERS, "listeners") /* It says where each rank listens. */    \
  X(LK_PORT_PLACE, "place")         /* It says where the script is. */        \
  X(LK_PORT_OUTPUT, "output")       /* It holds what the rank has printed. */ \
  X(LK_PORT_BUSY, "busy")           /* Another prompt is attached. */

#define LK_PORT_ENUMERATOR(value, name) value,
typedef enum lk_port_frame { LK_PORT_FRAMES(LK_PORT_ENUMERATOR) } lk_port_frame;

/* Starts the port's thread. If the script does not reach a requested safepoint by itself, the thread calls
 * the embedder's `interrupt`. */
lk_status lk_port_open(void);
/* Returns the number by which `lockstep attach` knows this job. */
int lk_port_job(void);
bool lk_port_is_attached(void);
/* Returns whether the job's prompt is on another host, which has failed or can no longer be heard from. */
bool lk_port_is_orphaned(void);

/* Returns the oldest message, which lasts until the next call. Its data is NULL if none comes in time. An
 * empty message says that the prompt has left. */
lk_bytes lk_port_take(double seconds);
/* Sends a message to the prompt, after all that the rank has printed. */
void lk_port_send(lk_bytes bytes);
/* Requests a safepoint after that long. */
void lk_port_remind(double seconds);
/* While this is on, the standard output and error of the process go to the prompt. */
lk_status lk_port_redirect(bool on);

/* A held rank pauses every timeout of the job, and keeps the job alive if another rank fails. If it wants a
 * prompt, the other ranks stop at a safepoint, and the launcher starts a prompt. */
void lk_port_hold(bool held, bool wants_prompt);
bool lk_port_anyone_wants_prompt(void);
