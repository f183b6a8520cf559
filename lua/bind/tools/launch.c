/* Binds core/launch, which starts a job's ranks or runs one program to its end. */
#include "bind/tools/tools.h"

#include "job/job.h"
#include "launch/subprocess.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { COMMAND = 1, FAULTS = 2, HOSTS = 3, PROMPT = 4, OPTIONS = 5 };

static const char **check_command(lua_State *L, int index) {
  luaL_checktype(L, index, LUA_TTABLE);
  size_t count = lua_rawlen(L, index);
  luaL_argcheck(L, count > 0 && count < INT_MAX, index, "expected a command");
  const char **command = lua_newuserdatauv(L, (count + 1) * sizeof *command, 0);
  for (size_t i = 0; i < count; i++) {
    bool is_string = lua_rawgeti(L, index, (lua_Integer)i + 1) == LUA_TSTRING;
    luaL_argcheck(L, is_string, index, "expected a list of strings");
    command[i] = lua_tostring(L, -1);
    lua_pop(L, 1);
  }
  command[count] = NULL;
  return command;
}

static void check_faults(lua_State *L, lk_diagnosis_settings *settings) {
  luaL_checktype(L, FAULTS, LUA_TTABLE);
  luaL_argcheck(L, lua_rawlen(L, FAULTS) <= LK_MAX_FAULTS, FAULTS, "too many faults");
  settings->fault_count = (int)lua_rawlen(L, FAULTS);
  for (int i = 0; i < settings->fault_count; i++) {
    lua_rawgeti(L, FAULTS, i + 1);
    settings->faults[i] = bind_check_fault(L, lua_gettop(L));
    lua_pop(L, 1);
  }
}

static int int_of(const lk_value *value) { return (int)LK_MIN(value->integer, INT_MAX); }

/* Reads the settings for several hosts, which are an array of fields in order, or nil for one host. */
static void check_hosts(lua_State *L, lk_host_settings *hosts) {
  if (lua_isnil(L, HOSTS)) return;
  luaL_checktype(L, HOSTS, LUA_TTABLE);
  int first = lua_gettop(L) + 1;
  for (int i = 1; i <= 4; i++) lua_rawgeti(L, HOSTS, i);
  BIND_ARGUMENTS(L, "run", first, "integer first_rank, integer local_size, integer port, string address");
  *hosts = (lk_host_settings){int_of(&in[0]), int_of(&in[1]), int_of(&in[2])};
  snprintf(hosts->master_address, sizeof hosts->master_address, "%s", in[3].string);
}

/* launch(command, faults, hosts, prompt_command, options) returns the exit status, and the reason if the
 * launcher itself failed. */
static int launch(lua_State *L) {
  BIND_ARGUMENTS(L, "run", OPTIONS,
                 "*, integer ranks, integer gpus, number timeout, integer max_restarts, string? log_dir, "
                 "string? trace, integer check_replicas, number slow_after");
  lk_launch_options options = {.command = check_command(L, COMMAND),
                               .prompt_command = check_command(L, PROMPT),
                               .ranks = int_of(&in[0]),
                               .gpus = int_of(&in[1]),
                               .timeout = in[2].number,
                               .max_restarts = int_of(&in[3]),
                               .log_dir = in[4].given ? in[4].string : NULL,
                               .trace_path = in[5].given ? in[5].string : NULL,
                               .diagnosis = {.check_replicas = in[6].integer, .slow_after = in[7].number}};
  check_faults(L, &options.diagnosis);
  check_hosts(L, &options.hosts);
  lua_getfield(L, PROMPT, "is_shell");
  options.is_shell = lua_toboolean(L, -1);
  int exit_status = 0;
  bool launched = lk_launch(&options, &exit_status) == LK_OK;
  lua_pushinteger(L, launched || exit_status != 0 ? exit_status : 1);
  if (!launched) lua_pushstring(L, lk_error_message());
  return launched ? 1 : 2;
}

/* Returns the number of GPUs to use. If a fault makes it 0, it also returns the reason. */
static int default_gpu_count(lua_State *L) {
  int gpus = 0;
  bool works = lk_job_default_gpu_count(&gpus) == LK_OK;
  lua_pushinteger(L, gpus);
  if (!works) lua_pushstring(L, lk_error_message());
  return works ? 1 : 2;
}

/* Returns why some of this process's standard output was not written, if that happened. A reader that has
 * closed the pipe does not count. Lua's print ignores errors, and the stream remembers only that there was
 * one. */
static int lost_output(lua_State *L) {
  int error = fflush(stdout) == 0 ? 0 : errno;
  struct stat kind;
  if (!ferror(stdout) || fstat(STDOUT_FILENO, &kind) != 0 || S_ISFIFO(kind.st_mode) || S_ISSOCK(kind.st_mode))
    return 0;
  if (isatty(STDOUT_FILENO) || errno == EIO) return 0; /* EIO means a terminal that has hung up. */
  lua_pushstring(L,
                 error ? strerror(error) : "a write failed (the usual cause is \"No space left on device\")");
  return 1;
}

static int prepare_launch(lua_State *L) {
  (void)L;
  lk_launch_prepare();
  return 0;
}

/* run_subprocess(command, seconds, is_launcher) runs a program to its end. A launcher that runs out of time
 * is first asked where its ranks are. */
static int run_subprocess(lua_State *L) {
  double seconds = luaL_checknumber(L, 2);
  int warning = lua_toboolean(L, 3) ? SIGUSR1 : 0;
  const char **command = check_command(L, COMMAND);
  lk_subprocess *result = lua_newuserdatauv(L, sizeof *result, 0);
  BIND_CALL(L, "run", lk_subprocess_run(command, seconds, warning, result));
  lua_newtable(L);
  lua_pushinteger(L, result->status);
  lua_setfield(L, -2, "status");
  lua_pushboolean(L, result->timed_out);
  lua_setfield(L, -2, "timed_out");
  lua_pushlstring(L, result->output.bytes, result->output.length);
  lua_setfield(L, -2, "output");
  lua_pushlstring(L, result->errors.bytes, result->errors.length);
  lua_setfield(L, -2, "errors");
  return 1;
}

/* set_variable(name, value) changes this process's environment, which no other thread may be reading. */
static int set_variable(lua_State *L) {
  BIND_ARGUMENTS(L, "set_variable", 1, "string name, string value");
  if (setenv(in[0].string, in[1].string, 1) != 0) bind_error(L, "set_variable", "%s", strerror(errno));
  return 0;
}

static int send_errors_to_output(lua_State *L) {
  if (dup2(STDOUT_FILENO, STDERR_FILENO) < 0) bind_error(L, "send_errors_to_output", "%s", strerror(errno));
  return 0;
}

void bind_open_launch(lua_State *L) {
  static const luaL_Reg functions[] = {{"launch", launch},
                                       {"set_variable", set_variable},
                                       {"default_gpu_count", default_gpu_count},
                                       {"lost_output", lost_output},
                                       {"prepare_launch", prepare_launch},
                                       {"run_subprocess", run_subprocess},
                                       {"send_errors_to_output", send_errors_to_output},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
  lua_pushinteger(L, LK_MAX_FAULTS);
  lua_setfield(L, -2, "max_faults");
}
