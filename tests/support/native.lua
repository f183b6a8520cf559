-- Builds the specs' C helpers. Each is preloaded, so that it stands in for functions of the C library. Some are also
-- Lua modules, through which a script steers them.
local process = require("support.process")

local native = {}

--- In a script: the helper that was preloaded.
function native.load(name)
  return assert(package.loadlib(assert(os.getenv("LOCKSTEP_TEST_HELPER")), "luaopen_" .. name))()
end

--- In a spec: the environment that preloads tests/NAME.c, built in `folder`. Otherwise nil, and why not.
function native.environment(name, folder)
  local flags = process.run({ "sh", "-c", "command -v cc >/dev/null && pkg-config --cflags lua5.4" })
  if flags.status ~= 0 then
    return nil, "this needs a C compiler, and Lua's headers"
  elseif process.under_tsan then
    return nil, "ThreadSanitizer must be the first to stand in for the C library"
  end
  local library = folder.path .. "/helper.so"
  -- -O2 makes the stand-ins tail calls. The leak checker knows the loader's own blocks by who called malloc.
  local built = process.run({
    "sh", "-c", ('cc -O2 -D_GNU_SOURCE -Wall -Werror -shared -fPIC -Wl,-z,lazy %s "$0" -o "$1" -ldl'):format(
    flags.stdout:match("[^\n]*")), ("tests/%s.c"):format(name), library,
  })
  assert(built.status == 0, built.output)
  return {
    LD_PRELOAD = library,
    LOCKSTEP_TEST_HELPER = library,
    ASAN_OPTIONS = (os.getenv("ASAN_OPTIONS") or "") .. ":verify_asan_link_order=0",
  }
end

return native
