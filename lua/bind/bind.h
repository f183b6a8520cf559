/* The Lua module, lockstep.core. Scripts use it through the library in lua/lockstep.
 *
 * This folder holds what every binding needs: errors, the way into core and back, scopes and userdata. Its
 * subfolders hold the bindings. Each has one header, and uses only those before it: tensor/, dist/, tools/.
 *
 * Terms:
 *   script    Any Lua code outside the library. An error names the script's line, not the library's.
 *   object    A userdata that owns something in core, and releases it when Lua collects it.
 *   callback  A Lua function that core calls, such as a gradient hook.
 *
 * Invariants:
 *   - A Lua error skips C's clean-up, so no C variable owns a resource while Lua can raise. The object that
 *     will hold a result is made first, and core writes straight into it.
 *   - No Lua error unwinds through core. Callbacks run protected, and their errors are raised again once core
 *     has returned.
 *   - A call into core may run finalizers when it allocates, and the shell when it waits. So bind_enter must
 *     first tell core which coroutine is running. BIND_CALL does that.
 *
 * In these headers, `name` is the function that the script called, for error messages, and each bind_open_*
 * function adds to the module's table, which is on top of the stack. */
#pragma once

#include "autograd/tally.h"
#include "job/job.h"
#include "job/settings.h"
#include "runtime.h"

#include <lauxlib.h>
#include <lua.h>

/* errors.c */

void bind_open_errors(lua_State *L);
/* Raises "file:line: name: message", with the script's line. */
_Noreturn void bind_error(lua_State *L, const char *name, const char *format, ...) LK_PRINTF(3, 4);
/* Raises the error that core has just reported, or the one that a callback raised. */
_Noreturn void bind_raise(lua_State *L, const char *name, lk_status status);
/* Handles an option that the function lacks. Pops its key, its value and the array of known names, and raises
 * unless it is one of PyTorch's that would change nothing. */
void bind_admit_option(lua_State *L, const char *name);
/* Returns advice to add to a message if the value is a boolean where a tensor belongs, and otherwise "". */
const char *bind_equality_advice(lua_State *L, int index);
/* This message handler saves the script's frames, for the traceback of an error that will be raised again. */
int bind_note_traceback(lua_State *L);
/* Describes a value for a message: "nil", "2.5", "a table". */
const char *bind_describe(lua_State *L, int index);
/* Tells whether a frame, filled in with "Sl", is the script's rather than the library's. */
bool bind_is_scripts(const lua_Debug *frame);
/* Writes the script's current file and line. */
void bind_locate(lua_State *L, char *text, size_t capacity);

/* call_sites.c */

/* Identifies the call that the script is making. Two calls on one line get different ids. */
void bind_locate_call(lua_State *L, lk_call_site *site);

/* runtime.c */

void bind_open_runtime(lua_State *L);
/* Makes this coroutine the one that core sees: its scopes, its line, and its stack for callbacks. */
void bind_enter(lua_State *L, const char *name);
/* Returns false inside a finalizer that an allocation is running, where bind_enter would raise. */
bool bind_can_enter(void);
#define BIND_CALL(L, name, call)                        \
  do {                                                  \
    bind_enter(L, name);                                \
    lk_status status_ = (call);                         \
    if (status_ != LK_OK) bind_raise(L, name, status_); \
  } while (0)
/* Gives a callback the id by which core knows it. The id does not keep the function alive. */
int64_t bind_number_callback(lua_State *L, int index);
/* Pushes two values, of which the second is the callback. Returns false if Lua has collected it. */
bool bind_push_callback(lua_State *L, int64_t id);
void bind_forget_callback(lua_State *L, int64_t id);
/* Calls `body` protected, with `data` as its argument. The first error value of a call into core is left on
 * the stack for bind_raise. */
lk_status bind_call_back(lua_CFunction body, void *data);
/* Does the same for the shell, whose failure becomes a warning and does not reach the script. */
void bind_call_aside(lua_CFunction body, void *data);
/* Runs the shell if it has asked for a safepoint. Returns true if the caller should cut its wait short. */
bool bind_safepoint(lua_State *L);
/* Pushes the registry's table of that key, making it with the given __mode if need be. */
void bind_push_weak_table(lua_State *L, const void *key, const char *mode);

/* scopes.c */

void bind_open_scopes(lua_State *L);
const lk_scope *bind_scope_of(lua_State *L);

/* objects.c */

typedef struct bind_class {
  const char *name;
  void (*release)(void *object); /* It is given the userdata. */
} bind_class;

/* Every object starts with one of these. */
typedef struct bind_object {
  const bind_class *class;
} bind_object;

/* tensor/handles.c defines this class. It is declared here because error messages recognise tensors. */
extern const bind_class bind_tensor_class;

/* Makes the class's metatable, and leaves it on the stack. */
void bind_define_class(lua_State *L, const bind_class *class);
/* Makes the metatable with these methods, and leaves the stack as it was. */
void bind_define_class_with_methods(lua_State *L, const bind_class *class, const luaL_Reg *methods);
/* Pushes an object that is zeroed and has two user values. */
void *bind_new_object(lua_State *L, const bind_class *class, size_t bytes);
/* Returns NULL if the value is not an object of this class. */
void *bind_test_object(lua_State *L, int index, const bind_class *class);
void *bind_check_object(lua_State *L, int index, const bind_class *class, const char *name);
