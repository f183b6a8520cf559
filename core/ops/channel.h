/* These are the two passes that batch normalisation makes over a tensor of shape [batch, channels, ...]. They
 * are separate ops so that ranks can pool their moments in between. Both compute in float64. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* The result has shape [2, channels], and holds each channel's mean, then its biased variance. A channel with
 * no values has zeros. */
lk_status lk_channel_moments(lk_tensor *x, lk_dtype dtype, lk_tensor **out);
/* Computes (x - centre) * scale + shift, with the dtype of x. The three vectors have shape [channels];
 * `shift` may be NULL. */
lk_status lk_channel_affine(lk_tensor *x, lk_tensor *centre, lk_tensor *scale, lk_tensor *shift,
                            lk_tensor **out);

LK_END_C
