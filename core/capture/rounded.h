/* A graph has the addresses of the rounded copies (tensor/rounded.h) that its step read or wrote. A replay
 * hook makes them current before each replay, whatever has happened to the weights since the last. */
#pragma once

#include "tensor/storage.h"

LK_BEGIN_C

/* Call this before any hook is added that raises versions. */
lk_status lk_capture_watch_rounded(void);
/* This is a member of the observer. The copy is current. */
lk_status lk_capture_add_rounded(lk_storage *weights, lk_storage *copy);

LK_END_C
