/* A token file may be larger than memory. It holds token ids as bare little-endian integers, or the same
 * after the header of NumPy or of llm.c. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_token_file lk_token_file;

/* `width` is a token's bytes, 1, 2, 4 or 8, and is negated if tokens are signed. It may be 0 for a file that
 * has a header. */
lk_status lk_token_file_open(const char *path, int width, lk_token_file **out);
/* This accepts NULL. */
void lk_token_file_close(lk_token_file *file);
int64_t lk_token_file_length(const lk_token_file *file);

/* Gives the `length` tokens from each of `starts`, which count from 0. The result is int64 on the CPU, with
 * one more dimension than `starts`. */
lk_status lk_token_file_windows(lk_token_file *file, lk_tensor *starts, int64_t length, lk_tensor **out);

LK_END_C
