/* A rank's end of the shell: a thread that admits one prompt at a time, and passes its messages to the
 * script. A prompt of the same user on this host comes by a Unix socket. One on another host comes by TCP,
 * where the rank listens only if the job spans hosts and has a token. */
#pragma once

#include "net/wire.h"

#define LK_PORT_PREFIX "lockstep-shell"

enum { LK_PORT_MAX_FRAME = 16 << 20 };

/* The prompt sends the first three, and the rank answers in kind. The thread answers two of them itself, so
 * they work even if the script is deep in a C call. */
#define LK_PORT_FRAMES(X)                                                               \
  X(LK_PORT_MESSAGE, "message") /* for the script, or from it */                        \
  X(LK_PORT_DOORS, "doors")     /* this rank, then a line for each: where it listens */ \
  X(LK_PORT_PLACE, "place")     /* where the script is */                               \
  X(LK_PORT_OUTPUT, "output")   /* what the rank has printed */                         \
  X(LK_PORT_BUSY, "busy")       /* another prompt is attached */

#define LK_PORT_ENUMERATOR(value, name) value,
typedef enum lk_port_frame { LK_PORT_FRAMES(LK_PORT_ENUMERATOR) } lk_port_frame;

/* The script attends at safe points: in a wait, or after the port's thread has called `summon`. */
lk_status lk_port_open(void (*summon)(void));
/* No more calls of `summon`. */
void lk_port_stop_summoning(void);
/* The number by which `lockstep attach` knows this job. */
int lk_port_job(void);
bool lk_port_is_attached(void);
/* Whether the host that has the job's prompt is another, and has failed. */
bool lk_port_is_orphaned(void);

/* The oldest message, which lasts until the next call. Its data is NULL if none comes in time. An empty one
 * says that the prompt has left. */
lk_bytes lk_port_take(double seconds);
/* It follows all that the rank has printed. */
void lk_port_send(lk_bytes message);
/* Asks for the script's attention after that long. */
void lk_port_remind(double seconds);
/* While this is on, the standard output and error of the process go to the prompt. */
lk_status lk_port_capture(bool on);

/* A held rank pauses every timeout of the job, and keeps it alive if another rank fails. One that wants a
 * prompt makes the other ranks attend, and the launcher offer one. */
void lk_port_hold(bool held, bool wants_prompt);
bool lk_port_anyone_wants_prompt(void);
