/* Redirects the standard output and error of the process into a pipe. It replaces the descriptors, so that
 * the output of C code and of children is caught too. */
#pragma once

#include "net/wire.h"

lk_status lk_redirect_set(bool on);
/* Returns the pipe's descriptor for polling, or -1. */
int lk_redirect_fd(void);
/* Reads from the pipe without blocking. The bytes last until the next call, and are empty once there are no
 * more. */
lk_bytes lk_redirect_read(void);
/* Writes to where the output went before. */
void lk_redirect_pass_on(lk_bytes bytes);
