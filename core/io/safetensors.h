/* A safetensors file holds a header's length in 8 bytes, the header in JSON, and then each tensor's elements,
 * little-endian and in row-major order. An archive's notes are the header's "__metadata__". */
#pragma once

#include "io/archive.h"

LK_BEGIN_C

/* Replaces the file as lk_file_replace does. The bytes do not depend on the tensors' devices or strides, nor
 * on the archive's order, which this changes to the file's. */
lk_status lk_safetensors_save(const char *path, lk_archive *archive);

/* Fills an empty archive, and leaves it empty on failure. No tensor is made until the whole header has been
 * checked against the file's size. */
lk_status lk_safetensors_load(const char *path, lk_device *device, lk_archive *out);

LK_END_C
