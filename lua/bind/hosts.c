#include "bind.h"

void bind_open_hosts(lua_State *L) { (void)L; }
