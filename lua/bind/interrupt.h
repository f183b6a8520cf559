/* Lets another thread reach the script, whatever it is doing. Until then the script pays nothing. */
#pragma once

#include "bind.h"

#include "base/text.h"

typedef struct bind_visit {
  lua_State *const
      *threads; /* the main thread, then the coroutine that it resumed, down to the running one */
  int thread_count;
  /* At a safe point the visitor is in a hook of the last thread, and may run Lua. Otherwise it is in a signal
   * handler during a long C call, and may only read frames. */
  bool at_safe_point;
} bind_visit;

typedef void bind_visitor(const bind_visit *visit);

/* On the script's thread, with its main Lua thread; NULL before that state closes. */
void bind_allow_interrupts(lua_State *main);
/* Has the script's thread run the visitor, and waits for that. False if it did not start in time. */
bool bind_interrupt(bind_visitor *visitor, double seconds);

/* errors.c: "in sleep at a.lua:3, called from a.lua:9", in the script's own frames. It allocates nothing. */
void bind_describe_place(const bind_visit *visit, lk_text *text);
