/* These functions read and write numPy's .npy files, in every real dtype of up to 64 bits. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Reads a contiguous tensor onto the CPU, whatever the file's order of bytes and of elements. int8,
 * int16 and uint16 become int32, and uint32 and uint64 become int64. */
lk_status lk_npy_read(const char *path, lk_tensor **out);

/* Writes the bytes that numpy.save would. It replaces the file as lk_file_replace does. */
lk_status lk_npy_write(const char *path, lk_tensor *tensor);

LK_END_C
