#pragma once

#include "bind.h"

#include "autograd/tally.h"

/* Which call in the script is running on this thread. */
void bind_locate_call(lua_State *L, lk_call_site *site);
void bind_open_means(lua_State *L);
