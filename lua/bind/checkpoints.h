#pragma once

#include <lua.h>

/* Adds its functions to the module's table, which is on top of the stack. */
void bind_open_checkpoints(lua_State *L);
