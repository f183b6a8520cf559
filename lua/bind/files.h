/* The parts that files.c opens. Each adds its functions to the module's table, on top of the stack. */
#pragma once

#include "bind.h"

void bind_open_datasets(lua_State *L);
void bind_open_json(lua_State *L);
void bind_open_signals(lua_State *L);
