/* Diverts the standard output and error of the process into a pipe, so that C code and children are caught
 * too. */
#pragma once

#include "net/wire.h"

lk_status lk_tap_set(bool on);
/* To poll, or -1. */
int lk_tap_fd(void);
/* Never blocks. The bytes last until the next call, and are empty once there are no more. */
lk_bytes lk_tap_read(void);
/* Writes to where the output went before. */
void lk_tap_pass_on(lk_bytes bytes);
