/* Opens a file for output without losing what an earlier job left there. */
#pragma once

/* Opens `path` for writing, and returns the descriptor, or -1 with errno set. A regular file that is not
 * empty is first renamed to PATH.1, or the first number that is free. If it does not begin with `signature`,
 * it is something else than earlier output: it then stays, and errno is EEXIST. */
int lk_open_keeping_old(const char *path, const char *signature);
