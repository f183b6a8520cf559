/* NumPy's .npz files are zip archives of .npy files, compressed or not. */
#pragma once

#include "io/archive.h"

LK_BEGIN_C

/* Returns whether the file is a zip archive. Not every zip archive is an .npz file. */
bool lk_npz_is_zip(const char *path);

/* Adds the array with the name `only` to the archive, or every array if that is NULL. Tensors are as
 * lk_npy_read gives them. */
lk_status lk_npz_read(const char *path, const char *only, lk_archive *out);

/* The plug-in that unpacks zip archives registers its reader here. */
typedef lk_status (*lk_npz_reader)(const char *path, long long file_bytes, const char *only, lk_archive *out);
void lk_npz_register(lk_npz_reader reader);

LK_END_C
