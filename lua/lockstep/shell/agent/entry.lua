--- The ways from a running script into the shell. A script that nobody stops loads no more of it than this.
local core = require("lockstep.core")

local entry = {}

--- The number by which `lockstep attach` knows the job, once the port is open.
---@type integer?
entry.job = nil
---@type string?
entry.problem = nil

--- A process that `lockstep shell` started ends with its prompt.
entry.belongs_to_prompt = false
--- The user has seen the job's error at a prompt, so those that follow from it open no other.
entry.is_failing = false

--- The stock one, which does not wait for this rank's calls.
entry.exit = os.exit

---@param belongs_to_prompt boolean
function entry.open(belongs_to_prompt)
  entry.belongs_to_prompt = belongs_to_prompt
  entry.job, entry.problem = core.open_port()
end

local has_ended = false

--- The script has ended, but its prompt or another rank's may want this one to stay.
function entry.reach_end()
  local is_attached, is_wanted = core.port_state()
  if not has_ended and (entry.belongs_to_prompt or is_attached or is_wanted) then
    has_ended = true
    require("lockstep.shell.agent.rank").stop("end")
  end
end

--- The coroutines in which the shell answers a prompt.
---@type table<thread, true>
entry.own_threads = setmetatable({}, { __mode = "k" })

--- The shell cannot begin inside itself, nor inside the loading of a module that it would then load again.
---@return boolean
local function is_bad_moment()
  local errors = require("lockstep.errors")
  for level = 3, 200 do
    local frame = debug.getinfo(level, "S")
    if not frame then
      break
    elseif frame.source == errors.library_source .. "shell/agent/rank.lua" then
      return true
    elseif frame.what == "main" and errors.is_in_library(frame.source) then
      local caller = debug.getinfo(level + 1, "f")
      if caller and caller.func == require then
        return true
      end
    end
  end
  return entry.own_threads[coroutine.running()] == true
end

--- Core calls this at a safepoint.
---@return boolean cuts_wait_short
function entry.on_safepoint()
  if is_bad_moment() then
    core.port_remind(0.002)
    return false
  end
  return require("lockstep.shell.agent.rank").on_safepoint()
end

return entry
