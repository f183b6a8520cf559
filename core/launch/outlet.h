/* An outlet is a queue of output with a thread that writes it, so that a slow reader holds up nothing else.
 * The descriptor is shared with other programs, and so cannot be made non-blocking. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct lk_outlet lk_outlet;

lk_status lk_outlet_open(int fd, lk_outlet **out);
/* Queues the bytes, even if the outlet is full. */
void lk_outlet_write(lk_outlet *outlet, const char *bytes, size_t count);
bool lk_outlet_is_full(lk_outlet *outlet);
/* Returns the errno of the first write that failed, or 0. A reader that has left does not count. */
int lk_outlet_error(lk_outlet *outlet);
/* Returns whether everything was written in that time. */
bool lk_outlet_flush(lk_outlet *outlet, double seconds);
/* This never blocks. */
void lk_outlet_close(lk_outlet *outlet);

/* Returns false, with errno set, if the descriptor refuses the bytes. */
bool lk_write_fully(int fd, const char *bytes, size_t count);
