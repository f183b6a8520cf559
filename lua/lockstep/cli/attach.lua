--- `lockstep attach` opens a prompt on a running job. The launcher starts its own prompts through this command too.
local argparse = require("argparse")
local connect = require("lockstep.shell.client.connection")
local core = require("lockstep.core")
local jobs = require("lockstep.shell.client.jobs")
local prompt = require("lockstep.shell.client.prompt")
local usage = require("lockstep.cli.usage")

--- This exit status tells the launcher not to offer another prompt, since there is no input for one.
local NO_INPUT = 3
local PATIENCE_SECONDS = 10

local function make_parser()
  local parser = argparse("lockstep attach", "Pauses a running job of yours, and opens a prompt on its ranks.")
  parser:argument("job", "Its launcher's process id, or a part of its command line. Default: the only one."):args("?")
  return parser
end

--- Waits until a rank of a new job is listening.
---@param number string
---@return lk.RunningJob
local function await_job(number)
  while true do
    for _, job in ipairs(jobs.list()) do
      if job.number == math.tointeger(number) then
        return job
      end
    end
    core.sleep(0.002)
  end
end

--- Says how to attach, and waits in case commands arrive on standard input anyway.
---@param number string
---@return string? first
local function await_first_input(number)
  io.stderr:write(("lockstep: the job has stopped for a prompt, and has no terminal. To open one: lockstep attach %s\n")
    :format(number))
  local first = not select(3, core.terminals()) and "" or nil
  while first == "" do
    first = not core.await_wires({}, 60, true) and "" or core.read_input()
  end
  return first
end

---@param kind "shell"|"stop"
---@param number string
---@param script string[]
---@return integer status
local function run_for_launcher(kind, number, script)
  core.end_with_parent(math.tointeger(number) or 0)
  local is_terminal, _, in_background = core.terminals()
  local first
  if kind == "stop" and (in_background or not is_terminal) then
    first = await_first_input(number)
    if not first then
      return NO_INPUT
    end
  end
  core.was_interrupted()
  local job = kind == "shell" and await_job(number) or jobs.find(number)
  local connection = job and connect(job, kind == "shell" and math.huge or PATIENCE_SECONDS)
  local options = { kind = kind, script = script[1] and script, first_input = first }
  local status = connection and prompt(connection, options) or 0
  return kind == "shell" and status or 0
end

--- Runs the command. An error that it raises ends the program with status 1.
---@param words string[]
---@return integer status
return function(words)
  if words[1] == "--for" and (words[2] == "shell" or words[2] == "stop") and words[3] then
    return run_for_launcher(words[2], words[3], table.move(words, 4, #words, 1, {}))
  end
  local parser = make_parser()
  local parsed, options = parser:pparse(words)
  if not parsed then
    return usage.reject(options, parser:get_usage())
  end
  local job, problem = jobs.find(options.job)
  core.was_interrupted()
  local connection = connect(job or error(problem, 0), PATIENCE_SECONDS) or error("the job has ended", 0)
  return prompt(connection, { kind = "visit" })
end
