/* A mapping is a read-only file in memory. The file may be truncated meanwhile, with no harm to the
 * process. */
#pragma once

#include "io/source.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

typedef struct lk_mapping {
  lk_source file;
  const uint8_t *bytes; /* only to be touched inside lk_mapping_use */
  bool broken;
} lk_mapping;

/* Maps `file`, which the caller has opened. */
lk_status lk_mapping_start(lk_mapping *mapping);

/* Calls `reader`, and then fails if what it saw may not have been the file's. */
lk_status lk_mapping_use(lk_mapping *mapping, void (*reader)(void *data), void *data);

/* This also closes the file. */
void lk_mapping_end(lk_mapping *mapping);

LK_END_C
