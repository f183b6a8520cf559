#include "bind.h"

void bind_open_diagnosis(lua_State *L) { (void)L; }
