/* What the files of the Lua module share.
 *
 * Raising an error skips C's clean-up, so nothing here owns a resource while Lua can raise: the userdata that
 * will hold a result is made first, and core writes straight into it. */
#pragma once

#include "autograd/segment.h"
#include "job/job.h"
#include "job/settings.h"
#include "runtime.h"

#include <lauxlib.h>
#include <lua.h>

/* Each adds its functions to the module's table, which is on top of the stack. */
void bind_open_errors(lua_State *L);
void bind_open_runtime(lua_State *L);
void bind_open_scopes(lua_State *L);
void bind_open_handles(lua_State *L);
void bind_open_tensors(lua_State *L);
void bind_open_ops(lua_State *L);
void bind_open_autograd(lua_State *L);
void bind_open_optimizers(lua_State *L);
void bind_open_collectives(lua_State *L);
void bind_open_reducers(lua_State *L);
void bind_open_replay(lua_State *L);
void bind_open_recordings(lua_State *L);
void bind_open_port(lua_State *L);
void bind_open_prompt(lua_State *L);
void bind_open_system(lua_State *L);
void bind_open_versions(lua_State *L);
void bind_open_files(lua_State *L);
void bind_open_datasets(lua_State *L);
void bind_open_json(lua_State *L);
void bind_open_signals(lua_State *L);
void bind_open_hosts(lua_State *L);
void bind_open_diagnosis(lua_State *L);
void bind_open_launch(lua_State *L);

/* errors.c */

/* Raises "file:line: name: message", with the line of the script rather than of the library. */
_Noreturn void bind_error(lua_State *L, const char *name, const char *format, ...) LK_PRINTF(3, 4);
_Noreturn void bind_raise(lua_State *L, const char *name, lk_status status);
/* For an option that the function lacks. Pops its key, its value and the array of known names, and raises
 * unless it is one of PyTorch's that would change nothing. */
void bind_admit_option(lua_State *L, const char *name);
/* What to add to a message about that value, if it is a boolean that stands where a tensor should; else "".
 */
const char *bind_equality_advice(lua_State *L, int index);
/* A message handler that notes the script's frames, for the traceback of an error that will be
 * raised again. */
int bind_note_traceback(lua_State *L);
/* Describes a value for a message: "nil", "2.5", "a table". */
const char *bind_describe(lua_State *L, int index);
/* Whether a frame, filled in with "Sl", is the script's rather than the library's. */
bool bind_is_scripts(const lua_Debug *frame);
void bind_locate(lua_State *L, char *text, size_t capacity);

/* runtime.c */

/* Makes this coroutine the one that core sees: its scopes, its line, and its stack for callbacks. */
void bind_enter(lua_State *L, const char *name);
#define BIND_CALL(L, name, call)                        \
  do {                                                  \
    bind_enter(L, name);                                \
    lk_status status_ = (call);                         \
    if (status_ != LK_OK) bind_raise(L, name, status_); \
  } while (0)
/* Core knows a Lua function by a number, which is good for as long as something else keeps it alive. */
int64_t bind_number_callback(lua_State *L, int index);
/* False if it has gone. Either way this pushes two values, the second being the function. */
bool bind_push_callback(lua_State *L, int64_t id);
void bind_forget_callback(lua_State *L, int64_t id);
/* For core's callbacks. Calls `body` protected, with `data` as its argument. The first error value of a call
 * into core is left on the stack for bind_raise. */
lk_status bind_call_back(lua_CFunction body, void *data);
/* The same for a body whose failure is none of the script's business. */
void bind_call_aside(lua_CFunction body, void *data);
bool bind_can_enter(void);
/* Pushes the registry's table of that key, making it with the given __mode if need be. */
void bind_push_weak_table(lua_State *L, const void *key, const char *mode);

/* scopes.c */

const lk_scope *bind_scope_of(lua_State *L);

/* objects.c: every userdata starts with one of these. */

typedef struct bind_class {
  const char *name;
  void (*release)(void *object); /* takes the userdata */
} bind_class;

typedef struct bind_object {
  const bind_class *class;
} bind_object;

/* Leaves the metatable on the stack. */
void bind_define_class(lua_State *L, const bind_class *class);
/* Leaves the stack as it was. */
void bind_define_class_with_methods(lua_State *L, const bind_class *class, const luaL_Reg *methods);
/* Zeroed, and with two user values. */
void *bind_new_object(lua_State *L, const bind_class *class, size_t bytes);
/* NULL for any other value. */
void *bind_test_object(lua_State *L, int index, const bind_class *class);
void *bind_check_object(lua_State *L, int index, const bind_class *class, const char *name);

/* handles.c */

typedef struct bind_handle {
  bind_object object;
  lk_tensor *tensor;
  bool freed;
  bool is_running_replica; /* it is a weight of a DataParallel replica whose forward is running */
  const char *replaced_by; /* the layer with inplace = true that it was given to, or NULL */
} bind_handle;

enum { BIND_DENSE = -1 };

extern const bind_class bind_tensor_class;
/* Pushes an empty handle, and gives the place for its tensor. */
lk_tensor **bind_new_handle(lua_State *L);
/* Pushes a holder that owns a list, for core to fill. */
lk_tensor_list *bind_new_list(lua_State *L);
/* NULL if the value is no tensor. A freed one raises, and so does one that an async collective is writing. */
lk_tensor *bind_test_tensor(lua_State *L, int index, const char *name);
lk_tensor *bind_check_tensor(lua_State *L, int index, const char *name);
/* For a caller that does not read the elements, or that checks the claims on them itself. */
lk_tensor *bind_peek_tensor(lua_State *L, int index, const char *name);
/* Pushes a holder of the tensors in an array. Unless `sparse_count` is BIND_DENSE, the array has that many
 * entries, and those that are no tensors give NULL. */
lk_tensor_list *bind_check_list(lua_State *L, int index, lua_Integer sparse_count, const char *name);
/* Completes the handle at `result`, which was computed from the first `argument_count` values on the stack.
 * If its tensor is one of theirs, that argument takes its place. */
void bind_finish_result(lua_State *L, int result, int argument_count);
/* Pushes an array of finished handles for a list, with false for NULL. */
void bind_push_list(lua_State *L, lk_tensor_list *list, int argument_count);
/* Pushes the table whose contents live as long as any handle whose graph reaches this one's. */
void bind_push_keepsakes(lua_State *L, int handle);
/* Makes a value one of those. */
void bind_keep(lua_State *L, int handle, int value);
/* After an in-place change of `target` that used the first `argument_count` values. */
void bind_note_change(lua_State *L, int target, int argument_count);

/* port.c */

/* A safepoint: lets the shell run, if it has asked to. True if a wait should be cut short. */
bool bind_safepoint(lua_State *L);

/* replay.c */

void bind_keep_running_checkpoint(lua_State *L, int handle);

/* A call that computes tensors from the values on the stack. A checkpointed segment is told of each. */
typedef struct bind_call {
  int argument_count; /* 0 unless a segment is running */
  lk_segment_mark mark;
  lk_random random;
  uint64_t version; /* of the first argument, which the call may write */
} bind_call;

bind_call bind_begin_call(lua_State *L);
/* The results may be NULL. */
void bind_end_call(lua_State *L, const char *name, const bind_call *call, lk_tensor *const *results,
                   int64_t count);

/* arguments.c */

/* Reads the stack's values from `first` to `last` by a signature. What it pushes must stay until `in` has
 * been used. */
void bind_read_arguments(lua_State *L, const char *name, const lk_signature *signature, int first, int last,
                         lk_value *in);
/* The same from the first value on, except that it only peeks at a first argument that must be a tensor. */
void bind_read_op_arguments(lua_State *L, const char *name, const lk_signature *signature, lk_value *in);
/* Declares `in`, for a function with a signature of its own. */
#define BIND_ARGUMENTS(L, name, first, text)                                        \
  static lk_signature signature_;                                                   \
  if (!signature_.results && lk_signature_parse(text " -> ", &signature_) != LK_OK) \
    bind_raise(L, name, LK_ERROR_ARGUMENT);                                         \
  lk_value in[LK_MAX_PARAMETERS];                                                   \
  bind_read_arguments(L, name, &signature_, first, lua_gettop(L), in)
/* Every entry of a table, whatever its key. */
lua_Integer bind_count_entries(lua_State *L, int index);
/* The length of a table that must have no gaps and no named fields, which would be passed over. */
lua_Integer bind_check_length(lua_State *L, int index, const char *name, const char *what);
/* Whole floats count. False for any other value, a numeric string too. */
bool bind_test_integer(lua_State *L, int index, int64_t *out);
bool bind_test_operand(lua_State *L, int index, const char *name, lk_operand *out);
/* A dimension or position, turned to count from 0. */
int64_t bind_check_index(lua_State *L, int index, const char *name, const char *what);

/* collectives.c */

lk_group *bind_check_group(lua_State *L, int index, const char *name);

/* diagnosis.c */

/* A table that lockstep.dist.fault_plan has checked, at a positive index. */
lk_fault bind_check_fault(lua_State *L, int index);

/* tables.c and indexing.c */

int bind_tensor_from_table(lua_State *L);
int bind_tensor_to_table(lua_State *L);
void bind_push_scalar(lua_State *L, lk_scalar value);
int bind_read_index(lua_State *L);
int bind_write_index(lua_State *L);
