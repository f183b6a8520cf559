/* IDX, .npy and token files from core/io, and the means to compare the ranks' data. */
#include "interrupt.h"

#include "io/idx.h"
#include "io/npy.h"
#include "io/tokens.h"
#include "world/notice.h"

static int read_idx(lua_State *L) {
  BIND_ARGUMENTS(L, "read_idx", 1, "string path");
  lk_tensor **tensor = bind_new_handle(L);
  BIND_CALL(L, "read_idx", BIND_LONG(lk_idx_read(in[0].string, tensor)));
  return 1;
}

static int read_npy(lua_State *L) {
  BIND_ARGUMENTS(L, "read_npy", 1, "string path");
  lk_tensor **tensor = bind_new_handle(L);
  BIND_CALL(L, "read_npy", BIND_LONG(lk_npy_read(in[0].string, tensor)));
  return 1;
}

static int write_npy(lua_State *L) {
  BIND_ARGUMENTS(L, "write_npy", 1, "string path, tensor tensor");
  BIND_CALL(L, "write_npy", lk_npy_write(in[0].string, in[1].tensor));
  return 0;
}

typedef struct tokens_holder {
  bind_object object;
  lk_token_file *file;
} tokens_holder;

static void release(void *object) { lk_token_file_close(((tokens_holder *)object)->file); }

static const bind_class tokens_class = {"lockstep.Tokens", release};

/* Returns the file and its length. */
static int open_tokens(lua_State *L) {
  BIND_ARGUMENTS(L, "TokenFile", 1, "string path, integer width");
  tokens_holder *holder = bind_new_object(L, &tokens_class, sizeof *holder);
  BIND_CALL(L, "TokenFile", lk_token_file_open(in[0].string, (int)in[1].integer, &holder->file));
  lua_pushinteger(L, lk_token_file_length(holder->file));
  return 2;
}

static lk_token_file **check_tokens(lua_State *L) {
  return &((tokens_holder *)bind_check_object(L, 1, &tokens_class, "TokenFile"))->file;
}

static int token_windows(lua_State *L) {
  BIND_ARGUMENTS(L, "TokenFile", 2, "tensor starts, integer length");
  lk_tensor **tokens = bind_new_handle(L);
  lk_token_file *file = *check_tokens(L);
  if (!file) bind_error(L, "TokenFile", "it has been closed");
  BIND_CALL(L, "TokenFile", BIND_LONG(lk_token_file_windows(file, in[0].tensor, in[1].integer, tokens)));
  return 1;
}

static int close_tokens(lua_State *L) {
  lk_token_file **file = check_tokens(L);
  lk_token_file_close(*file);
  *file = NULL;
  return 0;
}

/* Comparing */

/* The greatest value is the least only if all are equal. */
static lk_status compare_on_all(lk_group *group, int64_t value, bool *is_equal) {
  int64_t bounds[2] = {value, ~value};
  LK_AUTO lk_tensor *shared = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {2}}, LK_INT64, lk_device_cpu(), &shared));
  LK_TRY(lk_tensor_write(shared, bounds));
  lk_request request = {.kind = LK_ALL_REDUCE,
                        .tensor = shared,
                        .op = LK_MIN_OP,
                        .is_unasked = true,
                        .purpose = "DDP, comparing the ranks' first inputs"};
  LK_TRY(lk_collective(group, &request, NULL));
  LK_TRY(lk_tensor_read(shared, bounds));
  *is_equal = bounds[0] == ~bounds[1];
  return LK_OK;
}

/* is_equal_on_all(group, integer) is collective. */
static int is_equal_on_all(lua_State *L) {
  lk_group *group = bind_check_group(L, 1, "DDP");
  int64_t value = luaL_checkinteger(L, 2);
  bool is_equal = false;
  BIND_CALL(L, "DDP", compare_on_all(group, value, &is_equal));
  lua_pushboolean(L, is_equal);
  return 1;
}

static int post_notice(lua_State *L) {
  const char *line = luaL_checkstring(L, 1);
  BIND_CALL(L, "epoch", lk_notice_post(line));
  return 0;
}

static int notice_of(lua_State *L) {
  int rank = (int)luaL_checkinteger(L, 1);
  const char *line = NULL;
  BIND_CALL(L, "epoch", lk_notice_of(rank, &line));
  lua_pushstring(L, line);
  return 1;
}

void bind_open_datasets(lua_State *L) {
  static const luaL_Reg functions[] = {{"read_idx", read_idx},
                                       {"read_npy", read_npy},
                                       {"write_npy", write_npy},
                                       {"open_tokens", open_tokens},
                                       {"token_windows", token_windows},
                                       {"close_tokens", close_tokens},
                                       {"is_equal_on_all", is_equal_on_all},
                                       {"post_notice", post_notice},
                                       {"notice_of", notice_of},
                                       {NULL, NULL}};
  bind_define_class(L, &tokens_class);
  lua_pop(L, 1);
  luaL_setfuncs(L, functions, 0);
}
