#pragma once

#include "bind.h"

#include "comm/fault.h"

/* A table that lockstep.dist.fault_plan has checked, at a positive index. */
lk_fault bind_check_fault(lua_State *L, int index);
void bind_open_launch(lua_State *L);
