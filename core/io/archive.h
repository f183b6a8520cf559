/* io/ reads and writes files of tensors, tokens and text.
 *
 * An archive is what a file of tensors holds: tensors by name, and notes in text.
 * A source is a file that is open for reading (source.h).
 * A stored type is an element type as a file has it, which may be narrower than any dtype (stored.h).
 *
 * A reader trusts nothing in a file, and fails with a message on a bad one. A writer fills a temporary file
 * and then renames it (replacement.h), so a failure leaves the old file as it was. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_archive_entry {
  char *name;
  lk_tensor *tensor;
} lk_archive_entry;

typedef struct lk_archive_note {
  char *key;
  char *text; /* ends in a NUL, and may hold others */
  size_t length;
} lk_archive_note;

/* An archive owns its contents. It starts zeroed. */
typedef struct lk_archive {
  lk_archive_entry *entries;
  size_t entry_count, entry_capacity;
  lk_archive_note *notes;
  size_t note_count, note_capacity;
  bool checksummed; /* saving adds a checksum */
} lk_archive;

lk_status lk_archive_add(lk_archive *archive, const char *name, lk_tensor *tensor);
lk_status lk_archive_add_note(lk_archive *archive, const char *key, const char *text, size_t length);
void lk_archive_clear(lk_archive *archive);

LK_END_C
