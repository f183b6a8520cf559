/* These functions read the header of a safetensors file, and check all of it against the file's size. */
#pragma once

#include "io/archive.h"
#include "io/source.h"
#include "io/stored.h"

#include <jansson.h>

/* A record is what the header says of one tensor. The offsets count from the end of the header. */
typedef struct lk_safetensors_record {
  const char *name;
  const lk_stored_type *stored;
  lk_dtype dtype; /* that it is read as, which may be wider */
  lk_shape shape;
  long long begin, end;
} lk_safetensors_record;

typedef struct lk_safetensors_header {
  json_t *json;                   /* which holds the names */
  lk_safetensors_record *records; /* in the order of their data */
  size_t count;
  long long data_start;
} lk_safetensors_header;

/* The metadata goes into `notes`. `out` must start zeroed, and be cleared even after a failure. */
lk_status lk_safetensors_read_header(const lk_source *file, lk_safetensors_header *out, lk_archive *notes);
void lk_safetensors_header_clear(lk_safetensors_header *header);
/* Names the tensor in the message of a failure. */
lk_status lk_safetensors_blame(const char *name, lk_status status);
