/* NumPy's .npz files: zip archives of .npy files, compressed or not. */
#pragma once

#include "io/archive.h"

LK_BEGIN_C

/* Whether the file is a zip archive, which it may be and still not be an .npz file. */
bool lk_npz_is_zip(const char *path);

/* Adds the array with the name `only` to the archive, or every array if that is NULL. Tensors are as
 * lk_npy_read gives them. */
lk_status lk_npz_read(const char *path, const char *only, lk_archive *out);

/* For the plug-in that unpacks them. */
typedef lk_status (*lk_npz_reader)(const char *path, long long file_bytes, const char *only, lk_archive *out);
void lk_npz_register(lk_npz_reader reader);

LK_END_C
