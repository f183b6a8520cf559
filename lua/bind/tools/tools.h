/* The bindings of the launcher, of both ends of the shell, and of services such as time and JSON.
 *
 * port.c serves the shell's agent (lua/lockstep/shell/agent/rank.lua), and prompt.c serves its client
 * (lua/lockstep/shell/client/prompt.lua). Only module.c includes this header from outside the folder. */
#pragma once

#include "bind/dist/dist.h"

void bind_open_json(lua_State *L);
void bind_open_launch(lua_State *L);
void bind_open_port(lua_State *L);
void bind_open_prompt(lua_State *L);
void bind_open_system(lua_State *L);
void bind_open_versions(lua_State *L);
