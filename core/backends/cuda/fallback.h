/* A library may decline a call. The back end then offers it the call in other forms, and last runs a plain
 * kernel. Either way is slower, so each is counted (device/libraries.h), and warned about once. */
#pragma once

#include "device/libraries.h"
#include "tensor/layout.h"

LK_BEGIN_C

/* Call this once a declined call has been queued in another form. `form` completes "It took the call", and is
 * NULL for the plain kernel. The format describes the call, and `refusal` is the library's first answer. */
void lk_cuda_note_fallback(const lk_device *device, lk_library library, const char *refusal, const char *form,
                           const char *format, ...) LK_PRINTF(5, 6);

/* Makes a tensor on a kernel's argument, for copying it to or from another form. It does not keep the memory
 * alive. */
lk_status lk_cuda_borrow(lk_device *device, const void *data, lk_dtype dtype, lk_layout layout,
                         lk_tensor **out);

LK_END_C
