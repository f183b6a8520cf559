-- Runs programs for specs, always with a time limit.
local process = {}

--- The lockstep program that is running the specs.
process.lockstep = require("lockstep.core").program_path()

function process.quote(word)
  return "'" .. tostring(word):gsub("'", "'\\''") .. "'"
end

function process.read_file(path)
  local file <close> = assert(io.open(path, "rb"))
  return file:read("a")
end

--- ThreadSanitizer holds signals back during a blocking call, and sleeps for a second as a process exits.
process.under_tsan = process.read_file("/proc/self/maps"):find("libtsan") ~= nil

--- The body of a busy loop that a signal must reach. ThreadSanitizer delivers one only in a call to the C library.
process.SPIN = process.under_tsan and "os.time()" or ""
process.is_sanitized = process.read_file("/proc/self/maps"):find("lib[at]san") ~= nil

function process.processor_has(feature)
  return process.read_file("/proc/cpuinfo"):find(" " .. feature .. "%s") ~= nil
end

function process.write_file(path, contents)
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(contents))
  return path
end

--- A new folder, removed with its contents when the value is closed: `local folder <close> = process.folder()`.
function process.folder()
  local pipe <close> = assert(io.popen("mktemp -d"))
  local folder = { path = pipe:read("l") }
  function folder.write(name, contents)
    return process.write_file(folder.path .. "/" .. name, contents)
  end

  return setmetatable(folder, {
    __close = function()
      os.execute("rm -rf " .. process.quote(folder.path))
    end,
  })
end

--- Runs a list of words. Options: env (a table), timeout (seconds), input (text), cwd.
--- Returns { status, stdout, stderr, output }, where output is both. Running out of time is an error.
function process.run(words, options)
  options = options or {}
  local folder <close> = process.folder()
  local line = { "cd", process.quote(options.cwd or "."), "&& env" }
  for name, value in pairs(options.env or {}) do
    line[#line + 1] = process.quote(name .. "=" .. value)
  end
  local timeout = options.timeout or 120
  line[#line + 1] = "timeout -k 5 " .. timeout
  for _, word in ipairs(words) do
    line[#line + 1] = process.quote(word)
  end
  local input = folder.write("in", options.input or "")
  line[#line + 1] = ("<%s >%s/out 2>%s/err"):format(input, folder.path, folder.path)

  local _, how, code = os.execute(table.concat(line, " "))
  local result = {
    status = how == "signal" and 128 + code or code,
    stdout = process.read_file(folder.path .. "/out"),
    stderr = process.read_file(folder.path .. "/err"),
  }
  result.output = result.stdout .. result.stderr
  if result.status == 124 then
    error(("%s ran for more than %g s:\n%s"):format(table.concat(words, " "), timeout, result.output), 2)
  end
  return result
end

--- The processes among these that are still alive after a while: none, in a passing spec.
function process.survivors(pids, seconds)
  local core = require("lockstep.core")
  local deadline, alive = core.time() + seconds, {}
  for _, pid in ipairs(pids) do
    local function is_alive()
      local stat <close> = io.open("/proc/" .. pid .. "/stat")
      return stat and (stat:read("a") or ""):find("%) [^ZX]")
    end
    while is_alive() and core.time() < deadline do
      core.sleep(0.01)
    end
    alive[#alive + 1] = is_alive() and pid or nil
  end
  return alive
end

--- This process's id, and its parent's.
function process.ids()
  return process.read_file("/proc/self/stat"):match("^(%d+) %b() . (%d+)")
end

--- Runs a line of sh, in which `lockstep` is the program, in a folder that holds the source as s.lua.
--- Returns what process.run does. Options: those of process.run, and folder (to use instead of a new one).
function process.shell(line, source, options)
  options = options or {}
  local fresh <close> = not options.folder and process.folder() or nil
  local folder = options.folder or fresh
  folder.write("s.lua", source)
  return process.run({ "sh", "-c", 'PATH="${0%/*}:$PATH"; ' .. line, process.lockstep },
    { cwd = folder.path, env = options.env, timeout = options.timeout or 60 })
end

return process
