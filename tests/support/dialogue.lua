-- Talks to a running command a step at a time, through a pipe or through a real pseudo-terminal.
local core = require("lockstep.core")
local process = require("support.process")

local Dialogue = {}
Dialogue.__index = Dialogue

local PATIENCE = tonumber(os.getenv("LOCKSTEP_TEST_PATIENCE")) or 60

--- What it has printed, without the terminal's control sequences unless `raw`.
function Dialogue:output(raw)
  local file <close> = io.open(self.folder.path .. "/out", "rb")
  local text = file and file:read("a") or ""
  return raw and text or (text:gsub("\27%[[%d;?]*%a", ""):gsub("\r", ""))
end

local function await(self, what, test)
  local deadline = core.time() + PATIENCE
  while not test() do
    if core.time() > deadline then
      error(("waited in vain for %s after:\n%s"):format(what, self:output()), 3)
    end
    core.sleep(0.01)
  end
  return test()
end

--- Waits for each of the texts in turn, after those expected before. Returns all that it passed.
function Dialogue:expect(...)
  local first = self.position
  for _, text in ipairs({ ... }) do
    self.position = 1 + await(self, ("%q"):format(text), function()
      return select(2, self:output():find(text, self.position, true))
    end)
  end
  return self:output():sub(first, self.position - 1)
end

function Dialogue:send(keys)
  self.input:write(keys):flush()
  return self
end

function Dialogue:line(text)
  return self:send(text .. "\n")
end

local function read_number(self, name)
  return await(self, "its " .. name, function()
    local file <close> = io.open(self.folder.path .. "/" .. name)
    return file and file:read("n")
  end)
end

function Dialogue:pid()
  return read_number(self, "pid")
end

--- The command's own, or those of another process, oldest first.
function Dialogue:children(parent)
  parent = parent or self:pid()
  local pids = {}
  for pid in process.read_file(("/proc/%d/task/%d/children"):format(parent, parent)):gmatch("%d+") do
    pids[#pids + 1] = pid
  end
  return pids
end

function Dialogue:interrupt()
  return self.is_terminal and self:send("\3") or os.execute("kill -INT " .. self:pid()) and self
end

--- Waits for it to end by itself, and returns its exit status.
function Dialogue:status()
  return read_number(self, "status")
end

--- Ends its input first.
function Dialogue:finish()
  if self.is_terminal then
    self:send("\4")
  else
    self.input:close()
  end
  return self:status()
end

function Dialogue:__close()
  local ended <close> = io.open(self.folder.path .. "/status")
  if not ended then
    os.execute("kill -KILL " .. self:pid() .. " 2>/dev/null")
  end
  if io.type(self.input) == "file" then
    self.input:close()
  end
  self.shell:close()
  local _ <close> = self.folder
end

--- `line` is one command of sh, in which `lockstep` is the program. Options: terminal, env, script (for s.lua),
--- and files (contents by name).
return function(line, options)
  options = options or {}
  local folder = process.folder()
  folder.write("s.lua", options.script or "")
  for name, contents in pairs(options.files or {}) do
    folder.write(name, contents)
  end
  local env = ""
  for name, value in pairs(options.env or {}) do
    env = env .. " " .. process.quote(name .. "=" .. value)
  end
  folder.write("command", ("echo $$ > pid; exec env%s %s\n"):format(env, line))
  local command = options.terminal and "script -qefc 'stty cols 120 rows 50; exec sh command' /dev/null" or "sh command"
  assert(os.execute("mkfifo " .. folder.path .. "/in"))
  local shell = assert(io.popen(([[
    cd %s; export PATH=%s:$PATH LOCKSTEP_HISTORY=history TERM=xterm SHELL=/bin/sh; unset NO_COLOR
    timeout -k 5 300 %s < in > out 2>&1; echo $? > status
  ]]):format(folder.path, process.quote(process.lockstep:match("^(.*)/")), command)))
  local input = assert(io.popen("exec cat > " .. folder.path .. "/in", "w"))
  return setmetatable({ folder = folder, shell = shell, input = input, position = 1, is_terminal = options.terminal },
    Dialogue)
end
