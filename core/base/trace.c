#include "base/trace.h"

#include "base/threads.h"

#include <string.h>

lk_trace_log *lk_trace;

static void copy_cut(char *to, size_t capacity, const char *from) {
  size_t length = strnlen(from, capacity - 1);
  memcpy(to, from, length);
  to[length] = '\0';
}

lk_span lk_span_begin(const char *category, const char *name, const char *detail, bool concurrent) {
  lk_span span = __atomic_add_fetch(&lk_trace->count, 1, __ATOMIC_RELAXED);
  lk_trace_record *record = &lk_trace->records[(span - 1) % LK_TRACE_CAPACITY];
  record->start = record->end = 0;
  record->unfinished = false;
  record->concurrent = concurrent;
  copy_cut(record->category, sizeof record->category, category);
  copy_cut(record->name, sizeof record->name, name);
  copy_cut(record->detail, sizeof record->detail, detail);
  record->start = lk_clock_now();
  return span;
}

void lk_span_end(lk_span span) {
  bool overwritten = __atomic_load_n(&lk_trace->count, __ATOMIC_RELAXED) - span >= LK_TRACE_CAPACITY;
  if (!overwritten) lk_trace->records[(span - 1) % LK_TRACE_CAPACITY].end = lk_clock_now();
}
