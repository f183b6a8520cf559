/* A queue of output with a thread that writes it, so that a slow reader holds up nothing else. The descriptor
 * is shared with other programs, and so cannot be made non-blocking. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct lk_outlet lk_outlet;

lk_status lk_outlet_open(int fd, lk_outlet **out);
/* Takes the bytes even when it is full. */
void lk_outlet_write(lk_outlet *outlet, const char *bytes, size_t count);
bool lk_outlet_is_full(lk_outlet *outlet);
/* The errno of the first write that failed, or 0. A reader that has left does not count. */
int lk_outlet_error(lk_outlet *outlet);
/* Whether everything was written in that time. */
bool lk_outlet_flush(lk_outlet *outlet, double seconds);
/* Never blocks. */
void lk_outlet_close(lk_outlet *outlet);

/* False, with errno set, if the descriptor refuses them. */
bool lk_write_fully(int fd, const char *bytes, size_t count);
