#pragma once

#include "bind.h"

void bind_open_monitors(lua_State *L);
lk_monitor *bind_check_monitor(lua_State *L, int index);
