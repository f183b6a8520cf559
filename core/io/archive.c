#include "io/archive.h"

#include "base/heap.h"

#include <string.h>

lk_status lk_archive_add(lk_archive *archive, const char *name, lk_tensor *tensor) {
  LK_TRY(LK_RESERVE(archive->entries, archive->entry_capacity, archive->entry_count + 1));
  char *own_name = NULL;
  LK_TRY(lk_heap_copy_string(name, &own_name));
  archive->entries[archive->entry_count++] = (lk_archive_entry){own_name, lk_tensor_retain(tensor)};
  return LK_OK;
}

lk_status lk_archive_add_note(lk_archive *archive, const char *key, const char *text, size_t length) {
  LK_TRY(LK_RESERVE(archive->notes, archive->note_capacity, archive->note_count + 1));
  lk_archive_note note = {.length = length};
  LK_TRY(LK_NEW(note.text, length + 1));
  memcpy(note.text, text, length);
  lk_status status = lk_heap_copy_string(key, &note.key);
  if (status == LK_OK)
    archive->notes[archive->note_count++] = note;
  else
    free(note.text);
  return status;
}

void lk_archive_clear(lk_archive *archive) {
  for (size_t i = 0; i < archive->entry_count; i++) {
    free(archive->entries[i].name);
    lk_tensor_release(archive->entries[i].tensor);
  }
  for (size_t i = 0; i < archive->note_count; i++) {
    free(archive->notes[i].key);
    free(archive->notes[i].text);
  }
  free(archive->entries);
  free(archive->notes);
  *archive = (lk_archive){0};
}
