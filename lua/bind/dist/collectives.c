#include "bind/dist/dist.h"

#include "autograd/graph.h"

typedef struct group_object {
  bind_object object;
  lk_group *group;
} group_object;

typedef struct work_object {
  bind_object object;
  lk_differentiable call;
  lk_collective_kind kind;
  const char *name;
  int group_size;
} work_object;

static void release_work(void *object) { lk_differentiable_release(&((work_object *)object)->call); }

static const bind_class group_class = {"lockstep.Group", NULL}, work_class = {"lockstep.Work", release_work};

#define NAME(value, name) name,
static const char *const kind_names[] = {LK_COLLECTIVES(NAME) NULL}, *const op_names[] = {LK_REDUCE_OPS(NAME)
                                                                                              NULL};

lk_group *bind_check_group(lua_State *L, int index, const char *name) {
  return ((group_object *)bind_check_object(L, index, &group_class, name))->group;
}

static lk_group **new_group_object(lua_State *L) {
  return &((group_object *)bind_new_object(L, &group_class, sizeof(group_object)))->group;
}

static int world(lua_State *L) {
  lk_group **group = new_group_object(L);
  BIND_CALL(L, "dist", lk_group_world(group));
  return 1;
}

static int new_group(lua_State *L) {
  BIND_ARGUMENTS(L, "new_group", 1, "sizes ranks");
  lk_group **group = new_group_object(L);
  BIND_CALL(L, "new_group", lk_group_new(in[0].sizes.size, in[0].sizes.count, group));
  return 1;
}

static int group_rank(lua_State *L) {
  lua_pushinteger(L, lk_group_index(bind_check_group(L, 1, "rank")));
  return 1;
}

static int group_size(lua_State *L) {
  lua_pushinteger(L, lk_group_size(bind_check_group(L, 1, "size")));
  return 1;
}

static int group_ranks(lua_State *L) {
  const lk_group *group = bind_check_group(L, 1, "ranks");
  lua_createtable(L, lk_group_size(group), 0);
  for (int member = 0; member < lk_group_size(group); member++) {
    lua_pushinteger(L, lk_group_member(group, member));
    lua_rawseti(L, -2, member + 1);
  }
  return 1;
}

/* start(tensor, kind, group, op, peer, async, purpose, input) returns the work. An all_gather that is given
 * `input` fills `tensor`. */
static int start(lua_State *L) {
  lk_request request = {.kind = (lk_collective_kind)luaL_checkoption(L, 2, NULL, kind_names),
                        .op = (lk_reduce_op)luaL_checkoption(L, 4, "sum", op_names),
                        .peer = luaL_optinteger(L, 5, 0),
                        .async = lua_toboolean(L, 6),
                        .purpose = luaL_optstring(L, 7, NULL)};
  bool has_input = lua_gettop(L) >= 8;
  const char *name = has_input ? "all_gather_into_tensor" : kind_names[request.kind];
  lk_group *group = bind_check_group(L, 3, name);
  request.tensor = lua_isnil(L, 1) ? NULL : bind_peek_tensor(L, 1, name);
  if (has_input) {
    request.output = bind_peek_tensor(L, 1, name);
    request.tensor = bind_peek_tensor(L, 8, name);
  }
  work_object *made = bind_new_object(L, &work_class, sizeof *made);
  made->kind = request.kind;
  made->name = name;
  made->group_size = lk_group_size(group);
  BIND_CALL(L, name, lk_differentiable_start(group, &request, &made->call));
  if (request.tensor && lk_collective_is_in_place(request.kind)) bind_note_change(L, 1, 1);
  return 1;
}

/* wait(input, work, wants_rows) returns the new tensor or nil, and then each member's rows. It ends the work,
 * so that the result does not stay in memory until the collector finds it. */
static int wait(lua_State *L) {
  work_object *object = bind_check_object(L, 2, &work_class, "wait");
  const char *name = object->name;
  bool gathers = object->kind == LK_ALL_GATHER || object->kind == LK_GATHER;
  if (!object->call.work) bind_error(L, name, "the work has ended");
  lua_settop(L, 3);
  lk_tensor **result = bind_new_handle(L);
  if (gathers && lua_toboolean(L, 3)) lua_createtable(L, object->group_size, 0);
  BIND_CALL(L, name, lk_differentiable_wait(&object->call, result));
  for (int member = 0; member < object->group_size && lua_gettop(L) == 5; member++) {
    lua_pushinteger(L, lk_work_rows(object->call.work)[member]);
    lua_rawseti(L, 5, member + 1);
  }
  lk_differentiable_release(&object->call);
  if (*result) {
    bind_finish_result(L, 4, 1);
  } else {
    lua_pushnil(L);
    lua_replace(L, 4);
  }
  return lua_gettop(L) - 3;
}

/* declare_group(output, group) promises that the backward of the custom function which made `output`
 * communicates only in that group. */
static int declare_group(lua_State *L) {
  lk_node *node = lk_tensor_node(bind_peek_tensor(L, 1, "Function"));
  const lk_group *group = bind_check_group(L, 2, "Function");
  if (node) node->group = group;
  return 0;
}

static int job_rank(lua_State *L) {
  lua_pushinteger(L, lk_job_rank());
  return 1;
}

static int job_device(lua_State *L) {
  lk_device *device = NULL;
  BIND_CALL(L, "device", lk_job_device(&device));
  lua_pushstring(L, lk_device_name(device));
  return 1;
}

static int set_timeout(lua_State *L) {
  lk_job_set_timeout(luaL_checknumber(L, 1));
  return 0;
}

static int collective_count(lua_State *L) {
  lua_pushinteger(L, (lua_Integer)lk_job_collective_count());
  return 1;
}

static int finish_job(lua_State *L) {
  BIND_CALL(L, "at exit", lk_job_finish());
  return 0;
}

static int report_failure(lua_State *L) {
  lua_pushboolean(L, lk_job_report_failure(luaL_checkstring(L, 1)));
  return 1;
}

void bind_open_collectives(lua_State *L) {
  static const luaL_Reg functions[] = {{"world", world},
                                       {"new_group", new_group},
                                       {"start", start},
                                       {"wait", wait},
                                       {"declare_group", declare_group},
                                       {"job_rank", job_rank},
                                       {"job_device", job_device},
                                       {"set_timeout", set_timeout},
                                       {"collective_count", collective_count},
                                       {"finish_job", finish_job},
                                       {"report_failure", report_failure},
                                       {NULL, NULL}};
  static const luaL_Reg group_methods[] = {
      {"rank", group_rank}, {"size", group_size}, {"ranks", group_ranks}, {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
  bind_define_class(L, &work_class);
  lua_pop(L, 1);
  bind_define_class_with_methods(L, &group_class, group_methods);
}
