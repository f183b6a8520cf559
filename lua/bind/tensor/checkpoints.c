/* Writes and reads a checkpoint's file, one piece at a time. */
#include "bind/interrupt.h"
#include "bind/tensor/tensor.h"

#include "io/safetensors_stream.h"
#include "tensor/layout.h"

typedef struct file_object {
  bind_object object;
  lk_archive outline;
  lk_safetensors_reader *reader; /* NULL while writing, and once closed */
} file_object;

static void release(void *object) {
  file_object *file = object;
  lk_archive_clear(&file->outline);
  lk_safetensors_close(file->reader);
  file->reader = NULL;
}

static const bind_class file_class = {"lockstep.CheckpointFile", release};

/* Writing */

typedef struct request {
  int64_t callback;
  const char *name;
  lua_Integer number;
  lk_tensor *piece;
} request;

static int ask_for_piece(lua_State *L) {
  request *asked = lua_touserdata(L, 1);
  bind_push_callback(L, asked->callback);
  lua_pushstring(L, asked->name);
  lua_pushinteger(L, asked->number);
  lua_call(L, 2, 1);
  lk_tensor_share(bind_check_tensor(L, -1, "save_checkpoint"), &asked->piece);
  return 0;
}

static lk_status pour_pieces(void *context, const lk_archive_entry *entry, lk_byte_sink take, void *sink) {
  request asked = {.callback = *(int64_t *)context, .name = entry->name};
  for (int64_t left = entry->tensor->numel; left > 0;) {
    LK_AUTO lk_tensor *piece = NULL;
    asked.number++;
    LK_TRY(bind_call_back(ask_for_piece, &asked));
    lk_tensor_move(&asked.piece, &piece);
    LK_REQUIRE(piece->dtype == entry->tensor->dtype && piece->numel > 0 && piece->numel <= left,
               "a piece does not fit the tensor '%s'", entry->name);
    LK_TRY(lk_elements_pour(piece, take, sink));
    left -= piece->numel;
  }
  return LK_OK;
}

/* write_checkpoint(path, outline, metadata, get_piece) writes the file. The outline's tensors give only
 * shapes and dtypes. get_piece(name, number) returns a tensor's elements in order, and counts pieces from
 * 1. */
static int write_checkpoint(lua_State *L) {
  const char *name = "save_checkpoint", *path = luaL_checkstring(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  luaL_checktype(L, 3, LUA_TTABLE);
  luaL_checktype(L, 4, LUA_TFUNCTION);
  int64_t callback = bind_number_callback(L, 4);
  file_object *file = bind_new_object(L, &file_class, sizeof *file);
  for (lua_pushnil(L); lua_next(L, 2); lua_pop(L, 1)) {
    luaL_checktype(L, -2, LUA_TSTRING);
    lk_tensor *tensor = bind_check_tensor(L, -1, name);
    BIND_CALL(L, name, lk_archive_add(&file->outline, lua_tostring(L, -2), tensor));
  }
  for (lua_pushnil(L); lua_next(L, 3); lua_pop(L, 1)) {
    luaL_checktype(L, -2, LUA_TSTRING);
    luaL_checktype(L, -1, LUA_TSTRING);
    BIND_CALL(
        L, name,
        lk_archive_add_note(&file->outline, lua_tostring(L, -2), lua_tostring(L, -1), lua_rawlen(L, -1)));
  }
  file->outline.checksummed = true;
  BIND_CALL(L, name, BIND_LONG(lk_safetensors_save_from(path, &file->outline, pour_pieces, &callback)));
  release(file);
  return 0;
}

/* Reading */

static const char reading[] = "load_checkpoint";

/* Returns the open file, its metadata, and a list of { name, tensor } whose tensors give only shapes and
 * dtypes. */
static int open_checkpoint(lua_State *L) {
  BIND_ARGUMENTS(L, reading, 1, "string path");
  file_object *file = bind_new_object(L, &file_class, sizeof *file);
  lk_archive *outline = &file->outline;
  BIND_CALL(L, reading, BIND_LONG(lk_safetensors_open(in[0].string, outline, &file->reader)));
  lua_newtable(L);
  for (size_t i = 0; i < outline->note_count; i++) {
    lua_pushlstring(L, outline->notes[i].text, outline->notes[i].length);
    lua_setfield(L, -2, outline->notes[i].key);
  }
  lua_newtable(L);
  for (size_t i = 0; i < outline->entry_count; i++) {
    lua_createtable(L, 0, 2);
    lua_pushstring(L, outline->entries[i].name);
    lua_setfield(L, -2, "name");
    lk_tensor_move(&outline->entries[i].tensor, bind_new_handle(L));
    lua_setfield(L, -2, "tensor");
    lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
  lk_archive_clear(outline);
  return 3;
}

static int read_piece(lua_State *L) {
  const file_object *file = bind_check_object(L, 1, &file_class, reading);
  BIND_ARGUMENTS(L, reading, 2, "index entry, integer offset, tensor piece");
  if (!file->reader) bind_error(L, reading, "the file is closed");
  BIND_CALL(L, reading,
            BIND_LONG(lk_safetensors_read(file->reader, (size_t)in[0].index, in[1].integer, in[2].tensor)));
  return 0;
}

static int close_file(lua_State *L) {
  release(bind_check_object(L, 1, &file_class, reading));
  return 0;
}

static int is_writable(lua_State *L) {
  lua_pushboolean(L, lk_tensor_check_writable(bind_check_tensor(L, 1, reading)) == LK_OK);
  return 1;
}

void bind_open_checkpoints(lua_State *L) {
  static const luaL_Reg methods[] = {{"read", read_piece}, {"close", close_file}, {NULL, NULL}};
  bind_define_class_with_methods(L, &file_class, methods);
  static const luaL_Reg functions[] = {{"write_checkpoint", write_checkpoint},
                                       {"open_checkpoint", open_checkpoint},
                                       {"is_writable", is_writable},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
}
