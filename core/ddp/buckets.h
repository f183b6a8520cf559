/* The assignment of parameters to buckets. */
#pragma once

#include "tensor/layout.h"

typedef struct lk_bucket {
  lk_tensor *buffer;
  lk_tensor *gradients; /* the buffer, without the spare elements that end the last one */
  int first, count;     /* its parameters, in the layout's `members` */
} lk_bucket;

typedef struct lk_bucket_layout {
  lk_bucket *buckets; /* in launch order */
  int bucket_count;
  int *indices;
  int64_t *offsets;                 /* by parameter: elements into its bucket */
  lk_tensor *tail;                  /* the elements that end the last bucket, which are these two: */
  lk_tensor *error_flags, *digests; /* the ballot's votes, and the monitor's cells */
} lk_bucket_layout;

typedef struct lk_bucket_rules {
  size_t cap;
  bool packed;                  /* no gaps between gradients, which are otherwise aligned for the kernels */
  int64_t error_flags, digests; /* elements to add to the last bucket */
} lk_bucket_rules;

/* `order` lists the parameters as their gradients are expected. A bucket holds one dtype and device, and
 * closes once it reaches its cap. The first to start is small, so that communication begins early. */
lk_status lk_bucket_layout_new(const lk_tensor_list *parameters, const int *order, lk_bucket_rules rules,
                               lk_bucket_layout *out);
void lk_bucket_layout_clear(lk_bucket_layout *layout);
