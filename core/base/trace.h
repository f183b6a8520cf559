/* The trace is a record of what this process did and when. It is kept in memory that the launcher shares, so
 * it outlives a crash. While tracing is off, a span costs one test of a pointer. */
#pragma once

#include "base/macros.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

enum { LK_TRACE_CAPACITY = 1 << 19 }; /* spans; a longer run keeps its latest */

typedef struct lk_trace_record {
  double start, end; /* by lk_clock_now. `start` is written last, and `end` is 0 while the span is open */
  bool concurrent;   /* it goes on beside the script, so it need not nest in other spans */
  bool unfinished;   /* the launcher ended it, once its rank had gone */
  char category[14], name[112], detail[112];
} lk_trace_record;

typedef struct lk_trace_log {
  uint64_t count; /* of spans ever begun */
  lk_trace_record records[LK_TRACE_CAPACITY];
} lk_trace_log;

/* This is NULL while tracing is off. */
extern lk_trace_log *lk_trace;

/* A span is one timed stretch of the trace. The value 0 stands for none. */
typedef uint64_t lk_span;

/* Call this only while tracing, and on the script's thread. It copies the strings. */
lk_span lk_span_begin(const char *category, const char *name, const char *detail, bool concurrent);
/* Any thread may call this. */
void lk_span_end(lk_span span);

static inline void lk_span_cleanup(const lk_span *span) {
  if (*span) lk_span_end(*span);
}

/* Opens a span that lasts until the end of the block. Its arguments are evaluated only while tracing. */
#define LK_TRACE(category, name)                                                             \
  __attribute__((cleanup(lk_span_cleanup), unused)) const lk_span LK_JOIN(span_, __LINE__) = \
      lk_trace ? lk_span_begin(category, name, "", false) : 0

LK_END_C
