/* Binds safetensors and .npz files, and the file operations that Lua's io library lacks. */
#include "bind/interrupt.h"
#include "bind/tensor/tensor.h"

#include "io/elements.h"
#include "io/npz.h"
#include "io/replacement.h"
#include "io/safetensors.h"
#include "io/text_file.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Files of named tensors */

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

/* save_safetensors(path, tensors, metadata, checksummed) writes the file. */
static int save(lua_State *L) {
  const char *path = check_text(L, 1, "the path");
  luaL_checktype(L, 2, LUA_TTABLE);
  luaL_checktype(L, 3, LUA_TTABLE);
  bool checksummed = lua_toboolean(L, 4);
  lk_archive *archive = push_archive(L);
  archive->checksummed = checksummed;
  add_tensors(L, 2, archive);
  add_notes(L, 3, archive);
  BIND_CALL(L, checksummed ? "save_checkpoint" : "save", BIND_LONG(lk_safetensors_save(path, archive)));
  lk_archive_clear(archive);
  return 0;
}

static void push_tensors(lua_State *L, lk_archive *archive) {
  lua_newtable(L);
  for (size_t i = 0; i < archive->entry_count; i++) {
    lk_tensor_move(&archive->entries[i].tensor, bind_new_handle(L));
    lua_setfield(L, -2, archive->entries[i].name);
  }
}

/* Returns the tensors and the metadata. */
static int load(lua_State *L) {
  BIND_ARGUMENTS(L, "load", 1, "string path, device? device");
  lk_archive *archive = push_archive(L);
  BIND_CALL(
      L, "load",
      BIND_LONG(lk_safetensors_load(in[0].string, in[1].given ? in[1].device : lk_device_cpu(), archive)));
  push_tensors(L, archive);
  lua_newtable(L);
  for (size_t i = 0; i < archive->note_count; i++) {
    lua_pushlstring(L, archive->notes[i].text, archive->notes[i].length);
    lua_setfield(L, -2, archive->notes[i].key);
  }
  lk_archive_clear(archive);
  return 2;
}

/* `caller` is the function that an error names. */
static int read_npz(lua_State *L) {
  BIND_ARGUMENTS(L, "read_npz", 1, "string caller, string path, string? only");
  lk_archive *archive = push_archive(L);
  BIND_CALL(L, in[0].string,
            BIND_LONG(lk_npz_read(in[1].string, in[2].given ? in[2].string : NULL, archive)));
  push_tensors(L, archive);
  lk_archive_clear(archive);
  return 1;
}

static int is_zip(lua_State *L) {
  lua_pushboolean(L, lk_npz_is_zip(luaL_checkstring(L, 1)));
  return 1;
}

static int digest(lua_State *L) {
  uint8_t bytes[LK_DIGEST_BYTES];
  lk_tensor *tensor = bind_check_tensor(L, 1, "digest");
  BIND_CALL(L, "digest", lk_elements_digest(tensor, bytes));
  lua_pushlstring(L, (const char *)bytes, sizeof bytes);
  return 1;
}

/* Other files, and folders */

typedef struct span {
  const char *bytes;
  size_t length;
} span;

static lk_status write_text(FILE *file, void *data) {
  return lk_file_write(file, ((span *)data)->bytes, ((span *)data)->length);
}

/* replace_file(path, contents) returns true, or nil and the reason. */
static int replace_file(lua_State *L) {
  span contents;
  contents.bytes = luaL_checklstring(L, 2, &contents.length);
  if (lk_file_replace(luaL_checkstring(L, 1), write_text, &contents) == LK_OK) {
    lua_pushboolean(L, true);
    return 1;
  }
  lua_pushnil(L);
  lua_pushstring(L, lk_error_message());
  return 2;
}

typedef struct text_holder {
  bind_object object;
  char *text;
} text_holder;

static void free_text(void *object) {
  text_holder *holder = object;
  free(holder->text);
  holder->text = NULL;
}

static const bind_class text_class = {"lockstep.Text", free_text};

/* `caller` is the function that an error names. */
static int read_text(lua_State *L) {
  BIND_ARGUMENTS(L, "read_text", 1, "string caller, string path");
  text_holder *holder = bind_new_object(L, &text_class, sizeof *holder);
  size_t length = 0;
  BIND_CALL(L, in[0].string, BIND_LONG(lk_text_file_read(in[1].string, &holder->text, &length)));
  lua_pushlstring(L, holder->text, length);
  free_text(holder);
  return 1;
}

/* Returns true only if there is certainly nothing at the path, and not if it merely cannot be followed. */
static int is_absent(lua_State *L) {
  lua_pushboolean(L, access(luaL_checkstring(L, 1), F_OK) != 0 && errno == ENOENT);
  return 1;
}

typedef struct folder_holder {
  bind_object object;
  DIR *folder;
} folder_holder;

static void close_folder(void *object) {
  folder_holder *holder = object;
  if (holder->folder) closedir(holder->folder);
  holder->folder = NULL;
}

static const bind_class folder_class = {"lockstep.Folder", close_folder};

/* Returns the names in a folder, in no order, and including "." and "..". */
static int list_folder(lua_State *L) {
  BIND_ARGUMENTS(L, "list_folder", 1, "string path");
  folder_holder *holder = bind_new_object(L, &folder_class, sizeof *holder);
  holder->folder = opendir(in[0].string);
  if (!holder->folder) bind_error(L, "list_folder", "cannot open %s: %s", in[0].string, strerror(errno));
  lua_newtable(L);
  for (const struct dirent *entry; (entry = readdir(holder->folder));) {
    lua_pushstring(L, entry->d_name);
    lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
  }
  close_folder(holder);
  return 1;
}

void bind_open_files(lua_State *L) {
  static const luaL_Reg functions[] = {{"save_safetensors", save},     {"load_safetensors", load},
                                       {"read_npz", read_npz},         {"is_zip", is_zip},
                                       {"read_text", read_text},       {"digest", digest},
                                       {"replace_file", replace_file}, {"is_absent", is_absent},
                                       {"list_folder", list_folder},   {NULL, NULL}};
  bind_define_class(L, &archive_class);
  bind_define_class(L, &folder_class);
  bind_define_class(L, &text_class);
  lua_pop(L, 3);
  luaL_setfuncs(L, functions, 0);
}
