/* Random ops draw from the generator in base/random.h. */
#pragma once

#include "base/random.h"
#include "tensor/tensor.h"

LK_BEGIN_C

/* These overwrite x. `high` is excluded. */
lk_status lk_fill_uniform(lk_tensor *x, double low, double high);
lk_status lk_fill_normal(lk_tensor *x, double mean, double deviation);
lk_status lk_fill_integers(lk_tensor *x, int64_t low, int64_t high);

/* Gives 0 to count - 1 in the order that `stream` gives, as int64 on the CPU. It reads `count` blocks. */
lk_status lk_permutation(int64_t count, lk_random stream, lk_tensor **out);

/* Zeroes each element with probability p, and scales the rest by 1 / (1 - p). */
lk_status lk_dropout(lk_tensor *x, double p, lk_tensor **out);
/* Repeats a dropout that drew from `stream`, on a tensor of the same shape, which is not empty. */
lk_status lk_dropout_again(lk_tensor *x, double p, lk_random stream, lk_tensor **out);

LK_END_C
