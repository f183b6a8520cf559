/* Reports what Lua code handles while it runs. lua/lockstep/capture/watcher.lua decides what that means. */
#pragma once

#include "bind/bind.h"

void bind_open_watcher(lua_State *L);
