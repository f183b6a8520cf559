#include "bind.h"

void bind_open_files(lua_State *L) { (void)L; }
