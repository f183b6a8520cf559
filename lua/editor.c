/* lockstep.editor offers line editing and history, through libedit. It is a module of its own so that only a
 * prompt at a terminal loads that library. There is one editor, which lasts as long as the process. */
#include <lauxlib.h>
#include <lua.h>

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

enum { HISTORY_LINES = 5000 };
enum { PROMPT = 1, AWAIT, COMPLETE }; /* the arguments of read */

static EditLine *editor;
static History *lines;
static lua_State *reader;
static bool abandoned;
static char read_ahead; /* or 0 */
static int early_bytes; /* unread, and typed before the editor took the terminal */

static struct termios original_modes;
static volatile sig_atomic_t screen_is_stale;

/* libedit's own handlers would pass each signal on to the whole process group. */
static void on_signal(int number) {
  struct sigaction own;
  int error = errno;
  if (number != SIGWINCH && tcgetpgrp(STDIN_FILENO) == getpgrp())
    tcsetattr(STDIN_FILENO, TCSANOW, &original_modes);
  sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, &own);
  /* ThreadSanitizer blocks signals in a handler despite SA_NODEFER, and this one would come back for ever. */
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  pthread_sigmask(SIG_UNBLOCK, &only, NULL);
  raise(number);
  sigaction(number, &own, NULL);
  screen_is_stale = true;
  errno = error;
}

/* Sets the terminal's mode early. libedit would show the prompt first, and a quick answer would be echoed
 * twice. */
static void take_terminal(void) {
  el_set(editor, EL_PREP_TERM, 1);
  if (ioctl(STDIN_FILENO, FIONREAD, &early_bytes) != 0) early_bytes = 0;
}

static void retake_terminal(void) {
  screen_is_stale = false;
  el_set(editor, EL_PREP_TERM, 0);
  take_terminal();
  el_resize(editor);
}

static void handle_signals(void) {
  static const int numbers[] = {SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
    struct sigaction before, action = {.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_NODEFER};
    sigaction(numbers[i], NULL, &before);
    if (before.sa_handler != SIG_IGN) sigaction(numbers[i], &action, NULL);
  }
}

static char *prompt_of(EditLine *unused) {
  (void)unused;
  return (char *)lua_tostring(reader, PROMPT);
}

static bool has_input(void) { return read_ahead || poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0) > 0; }

/* await() returns when there is input, or with news to print above the line, or with false to abandon it. */
static bool await_input(void) {
  while (!has_input()) {
    lua_pushvalue(reader, AWAIT);
    abandoned = lua_pcall(reader, 0, 1, 0) != LUA_OK || lua_type(reader, -1) == LUA_TBOOLEAN;
    if (abandoned) return false;
    if (lua_isstring(reader, -1) || screen_is_stale) {
      if (screen_is_stale) retake_terminal();
      printf("\r\33[K%s", lua_isstring(reader, -1) ? lua_tostring(reader, -1) : "");
      el_set(editor, EL_REFRESH);
    }
    lua_pop(reader, 1);
  }
  return true;
}

/* Linux stores a Ctrl-D that was typed in line mode as a zero byte. */
static ssize_t read_byte(char *byte) {
  ssize_t count = read(STDIN_FILENO, byte, 1);
  if (count == 1 && early_bytes > 0) {
    early_bytes--;
    if (*byte == 0) *byte = (char)original_modes.c_cc[VEOF];
  }
  return count;
}

static int read_character(EditLine *unused, wchar_t *character) {
  (void)unused;
  for (mbstate_t state = {0}; await_input();) {
    char byte = read_ahead;
    ssize_t count = byte ? 1 : read_byte(&byte);
    read_ahead = 0;
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return (int)count;
    size_t result = mbrtowc(character, &byte, 1, &state);
    if (result == (size_t)-1) state = (mbstate_t){0};
    if (result <= 1) return 1;
  }
  errno = EINTR;
  return -1;
}

/* Input that is already waiting was pasted or typed ahead. What follows a tab tells which. */
static bool tab_was_pasted(void) {
  return has_input() && read_byte(&read_ahead) == 1 && !strchr("\r\n(.:[", read_ahead);
}

/* A tab that is pasted, or that begins a line, indents. Otherwise complete(text before the cursor) returns
 * what to insert, and perhaps a list to show. */
static unsigned char on_tab(EditLine *unused, int key) {
  (void)unused, (void)key;
  const LineInfo *line = el_line(editor);
  size_t length = (size_t)(line->cursor - line->buffer);
  if (strspn(line->buffer, " ") >= length || tab_was_pasted())
    return el_insertstr(editor, "  ") ? CC_ERROR : CC_REFRESH;
  int top = lua_gettop(reader);
  lua_pushvalue(reader, COMPLETE);
  lua_pushlstring(reader, line->buffer, length);
  bool answered = lua_pcall(reader, 1, 2, 0) == LUA_OK, lists = answered && lua_isstring(reader, -1);
  if (answered && lua_isstring(reader, -2)) el_insertstr(editor, lua_tostring(reader, -2));
  if (lists) printf("\n%s\n", lua_tostring(reader, -1));
  lua_settop(reader, top);
  return lists ? CC_REDISPLAY : CC_REFRESH;
}

/* open(history_path?) starts the editor, and loads the history. */
static int open_editor(lua_State *L) {
  const char *path = luaL_optstring(L, 1, NULL);
  if (editor) return 0;
  setlocale(LC_CTYPE, "");
  if (strcmp(nl_langinfo(CODESET), "UTF-8") != 0) setlocale(LC_CTYPE, "C.UTF-8");
  tcgetattr(STDIN_FILENO, &original_modes);
  lines = history_init();
  editor = lines ? el_init("lockstep", stdin, stdout, stderr) : NULL;
  if (!editor) return luaL_error(L, "cannot start the line editor");
  HistEvent event;
  history(lines, &event, H_SETSIZE, HISTORY_LINES);
  history(lines, &event, H_SETUNIQUE, 1);
  if (path) history(lines, &event, H_LOAD, path);
  el_set(editor, EL_EDITOR, "emacs");
  handle_signals();
  el_set(editor, EL_HIST, history, lines);
  el_set(editor, EL_PROMPT, prompt_of);
  el_wset(editor, EL_GETCFN, read_character);
  el_set(editor, EL_ADDFN, "complete", "Complete a name", on_tab);
  static const char *const keys[][2] = {{"^I", "complete"},
                                        {"^R", "em-inc-search-prev"},
                                        {"^W", "ed-delete-prev-word"},
                                        {"\\e[3~", "ed-delete-next-char"},
                                        {"\\e[1~", "ed-move-to-beg"},
                                        {"\\e[4~", "ed-move-to-end"},
                                        {"\\e[1;5C", "em-next-word"},
                                        {"\\e[1;5D", "ed-prev-word"}};
  for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
    el_set(editor, EL_BIND, keys[i][0], keys[i][1], NULL);
  el_source(editor, NULL);
  return 0;
}

/* read(prompt, await, complete) returns a line, nil at the end of input, or false if it was abandoned. */
static int read_line(lua_State *L) {
  luaL_checkstring(L, PROMPT);
  luaL_checktype(L, AWAIT, LUA_TFUNCTION);
  luaL_checktype(L, COMPLETE, LUA_TFUNCTION);
  if (!editor || reader) return luaL_error(L, "the line editor is not ready");
  reader = L;
  abandoned = false;
  take_terminal();
  int count = 0;
  const char *line = el_gets(editor, &count);
  reader = NULL;
  if (abandoned)
    lua_pushboolean(L, false);
  else
    lua_pushstring(L, count > 0 ? line : NULL);
  return 1;
}

/* remember(entry, history_path?) returns whether the history was saved. */
static int remember(lua_State *L) {
  const char *entry = luaL_checkstring(L, 1), *path = luaL_optstring(L, 2, NULL);
  if (!lines) return 0;
  HistEvent event;
  history(lines, &event, H_ENTER, entry);
  lua_pushboolean(L, !path || history(lines, &event, H_SAVE, path) >= 0);
  return 1;
}

__attribute__((visibility("default"))) int luaopen_lockstep_editor(lua_State *L);

int luaopen_lockstep_editor(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"open", open_editor}, {"read", read_line}, {"remember", remember}, {NULL, NULL}};
  luaL_newlib(L, functions);
  return 1;
}
