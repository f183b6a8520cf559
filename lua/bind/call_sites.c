/* Tells one call in a script from another, so that the reducer can weigh each mean by its own count. */
#include "bind/bind.h"

#include "base/hash.h"

#include <string.h>

/* Lua's API tells only the line of a call, and `mean(a) + mean(b)` on one line must differ from a loop on one
 * line. So this reads the frame's instruction pointer, which in every release of Lua 5.4 is the fifth word of
 * a CallInfo. The word is compared and never followed, and a spec of two means on one line guards it. */
static uintptr_t instruction_of(const lua_Debug *frame) {
  _Static_assert(LUA_VERSION_NUM == 504, "check where CallInfo keeps savedpc");
  uintptr_t words[5];
  memcpy(words, frame->i_ci, sizeof words);
  return words[4];
}

/* The library's frames count too, so that two means inside one of its functions are two calls. */
void bind_locate_call(lua_State *L, lk_call_site *site) {
  enum { MOST_FRAMES = 32 };
  bind_locate(L, site->text, sizeof site->text);
  site->id = LK_HASH_START;
  lua_Debug frame;
  for (int level = 1; level <= MOST_FRAMES && lua_getstack(L, level, &frame); level++) {
    lua_getinfo(L, "Sl", &frame);
    if (frame.what[0] == 'C') continue;
    uintptr_t instruction = instruction_of(&frame);
    site->id = lk_hash_add(site->id, &instruction, sizeof instruction);
    if (bind_is_scripts(&frame)) return;
  }
}
