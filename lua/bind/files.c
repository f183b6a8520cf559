/* lk.save and lk.load. */
#include "bind.h"

#include "io/safetensors.h"

#include <string.h>

typedef struct archive_holder {
  bind_object object;
  lk_archive archive;
} archive_holder;

static void release(void *object) { lk_archive_clear(&((archive_holder *)object)->archive); }

static const bind_class archive_class = {"lockstep.Archive", release};

static lk_archive *push_archive(lua_State *L) {
  return &((archive_holder *)bind_new_object(L, &archive_class, sizeof(archive_holder)))->archive;
}

static const char *check_text(lua_State *L, int index, const char *what) {
  if (lua_type(L, index) != LUA_TSTRING)
    bind_error(L, "save", "%s must be a string, got %s", what, bind_describe(L, index));
  const char *text = lua_tostring(L, index);
  if (strlen(text) != lua_rawlen(L, index)) bind_error(L, "save", "%s holds a NUL, after '%s'", what, text);
  return text;
}

static void add_tensors(lua_State *L, int table, lk_archive *archive) {
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    const char *name = check_text(L, -2, "a tensor's name");
    const bind_handle *handle = bind_test_object(L, -1, &bind_tensor_class);
    if (!handle) bind_error(L, "save", "'%s' must be a tensor, got %s", name, bind_describe(L, -1));
    if (handle->freed) bind_error(L, "save", "the tensor '%s' has been freed", name);
    lk_tensor *tensor = bind_check_tensor(L, -1, "save");
    BIND_CALL(L, "save", lk_archive_add(archive, name, tensor));
  }
}

static void add_notes(lua_State *L, int table, lk_archive *archive) {
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    const char *key = check_text(L, -2, "a key of the metadata");
    if (lua_type(L, -1) != LUA_TSTRING)
      bind_error(L, "save", "the metadata '%s' must be a string, got %s", key, bind_describe(L, -1));
    BIND_CALL(L, "save", lk_archive_add_note(archive, key, lua_tostring(L, -1), lua_rawlen(L, -1)));
  }
}

/* save_safetensors(path, tensors, metadata) */
static int save(lua_State *L) {
  const char *path = check_text(L, 1, "the path");
  luaL_checktype(L, 2, LUA_TTABLE);
  luaL_checktype(L, 3, LUA_TTABLE);
  lk_archive *archive = push_archive(L);
  add_tensors(L, 2, archive);
  add_notes(L, 3, archive);
  BIND_CALL(L, "save", lk_safetensors_save(path, archive));
  lk_archive_clear(archive);
  return 0;
}

/* Returns the tensors and the metadata. */
static int load(lua_State *L) {
  BIND_ARGUMENTS(L, "load", 1, "string path, device? device");
  lk_archive *archive = push_archive(L);
  BIND_CALL(L, "load",
            lk_safetensors_load(in[0].string, in[1].given ? in[1].device : lk_device_cpu(), archive));
  lua_newtable(L);
  for (size_t i = 0; i < archive->entry_count; i++) {
    lk_tensor_move(&archive->entries[i].tensor, bind_new_handle(L));
    lua_setfield(L, -2, archive->entries[i].name);
  }
  lua_newtable(L);
  for (size_t i = 0; i < archive->note_count; i++) {
    lua_pushlstring(L, archive->notes[i].text, archive->notes[i].length);
    lua_setfield(L, -2, archive->notes[i].key);
  }
  lk_archive_clear(archive);
  return 2;
}

void bind_open_files(lua_State *L) {
  static const luaL_Reg functions[] = {{"save_safetensors", save}, {"load_safetensors", load}, {NULL, NULL}};
  bind_define_class(L, &archive_class);
  lua_pop(L, 1);
  luaL_setfuncs(L, functions, 0);
}
