#pragma once

#include "bind.h"

void bind_open_clipping(lua_State *L);
