--- lk.session: replays the lines that :save wrote.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local frames = require("lockstep.shell.agent.frames")
local introduce = require("lockstep.introduce")
local lines = require("lockstep.shell.agent.lines")
local load_script = require("lockstep.shell.agent.script")
local ranges = require("lockstep.shell.ranges")
local render = require("lockstep.shell.agent.render")
local repro = require("lockstep.repro")
local scope = require("lockstep.shell.agent.scope")

---@class lk.SavedSession
---@field ranks integer
---@field seed integer rank r starts from this plus r
---@field script? string[] a path and arguments: the lines run at its end, among its locals
---@field [integer] string|{ [1]: string, fails: string }

local FIELDS = { ranks = check.positive_integer, seed = check.integer, script = check.list }
local line_kind = check.kind("a string, or { string, fails = message }", function(value)
  return type(value) == "string"
    or type(value) == "table" and type(value[1]) == "string" and type(value.fails) == "string"
end)

local function show(...)
  if select("#", ...) > 0 then
    print((render(...)))
  end
end

---@param saved lk.SavedSession
---@param count integer of its lines
local function run_lines(saved, count)
  lines.seed(saved.seed)
  for index = 1, count do
    local line = saved[index]
    local ranks, source = ranges.split_target(type(line) == "table" and line[1] or line --[[@as string]], saved.ranks)
    local function run()
      local chunk, problem = scope.compile(source)
      show((chunk or error(problem, 0))())
    end
    for _, rank in ipairs(ranks or { core.job_rank() }) do
      if rank == core.job_rank() and type(line) == "table" and index < #saved then
        show(select(2, pcall(run))) -- Only a failure of the last line ends the replay.
      elseif rank == core.job_rank() then
        run()
      end
    end
  end
end

---@param saved lk.SavedSession
---@param count integer
local function replay(saved, count)
  local size = require("lockstep.dist").world_size()
  if size ~= saved.ranks then
    errors.raise("session", "it was typed on %d ranks, and this job has %d; use `lockstep run -n %d`", saved.ranks,
      size, saved.ranks)
  elseif not saved.script then
    return run_lines(saved, count)
  end
  local path, arguments = saved.script[1], table.move(saved.script, 2, #saved.script, 1, {})
  introduce(path, arguments)
  assert(load_script(path, function()
    local thread = coroutine.running()
    coroutine.wrap(function()
      scope.choose({ frames.of({ thread })[1] }, 1)
      run_lines(saved, count)
    end)()
  end))(table.unpack(arguments))
end

--- Under `lockstep repro`, a failure of the last line is the faulty side, and the lines before it are the right side.
---@param saved lk.SavedSession
---@return lk.Repro?
return function(saved)
  local fields = {}
  for key, value in next, check.argument("session", "its argument", saved, check.table) do
    if math.type(key) == "integer" then
      check.argument("session", "line " .. key, value, line_kind)
    else
      fields[key] = value
    end
  end
  check.options("session", fields, FIELDS)
  check.argument("session", "ranks", saved.ranks, FIELDS.ranks)
  check.argument("session", "seed", saved.seed, FIELDS.seed)
  if not repro.is_loading then
    return replay(saved, #saved)
  end
  local failure = type(saved[#saved]) == "table" and saved[#saved].fails or nil
  return repro.accept({
    title = ("%d line%s from a prompt"):format(#saved, #saved == 1 and "" or "s"),
    ranks = saved.ranks,
    expect = failure,
    faulty = failure and function()
      replay(saved, #saved)
    end,
    right = function()
      replay(saved, failure and #saved - 1 or #saved)
    end,
  })
end
