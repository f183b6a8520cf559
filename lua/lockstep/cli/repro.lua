--- `lockstep repro` lists or runs bug reproductions. lockstep.repro defines the terms.
local argparse = require("argparse")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local explain = require("lockstep.repro.explain")
local load_repro = require("lockstep.repro").load
local run_trial = require("lockstep.repro.trial")
local shipped = require("lockstep.repro.shipped")
local usage = require("lockstep.cli.usage")

local SIDES = { "faulty", "right" }

---@param text string
---@return number?, string?
local function seconds(text)
  local value = tonumber(text)
  if not value or value <= 0 or value == math.huge then
    return nil, ("--timeout must be a positive number of seconds, got '%s'"):format(text)
  end
  return value
end

local function make_parser()
  local parser = argparse("lockstep repro", "Runs a bug's faulty pattern and its right one. With no name, lists them.")
  parser:argument("name", "One from the list, or a file of your own."):args("?")
  parser:flag("--all", "Run every one in the list.")
  parser:option("--device", "Where the ranks compute.", "cpu"):convert(usage.device_type)
  parser:option("--timeout", "How long each side may run.", "60"):argname("SECONDS"):convert(seconds)
  return parser
end

--- Loads a file's description. Its top level may not exit, since that status would look like this command's verdict.
---@param path string
---@return lk.Repro
local function describe(path)
  local exit = os.exit
  rawset(os, "exit", function()
    error("it calls os.exit outside its two sides", 0)
  end)
  local loaded, result = pcall(load_repro, path)
  rawset(os, "exit", exit)
  if not loaded then
    error(("%s is not a valid reproduction: %s"):format(path, result), 0)
  end
  return result
end

--- Returns the file that a word on the command line names, or nil and the reason.
---@param word string
---@return string?, string?
local function locate(word)
  local problem = usage.script_problem(word)
  if word:find("/") or word:find("%.lua$") then
    return not problem and word or nil, problem
  end
  local names, spellings = shipped.spellings(), {}
  if names[word:lower()] then
    return shipped.path(names[word:lower()])
  elseif not problem then
    return word
  end
  for spelling in next, names do
    spellings[#spellings + 1] = spelling
  end
  table.sort(spellings)
  local suggestion = errors.suggest(word, spellings, function(spelling)
    return "'" .. names[spelling] .. "'"
  end)
  return nil, ("there is no reproduction '%s'%s `lockstep repro` lists them")
    :format(word, suggestion ~= "" and suggestion or ";")
end

local function list()
  for _, name in ipairs(shipped.names()) do
    local repro = describe(shipped.path(name))
    print(("%-27s %d %-6s %s"):format(name, repro.ranks, repro.ranks == 1 and "rank" or "ranks", repro.title))
  end
end

---@param path string
---@param options table
---@return boolean reproduced
local function run_one(path, options)
  local repro, reproduced = describe(path), true
  explain.heading(path, repro, options.device)
  for _, side in ipairs(repro.faulty and SIDES or { "right" }) do
    print()
    local trial = run_trial(path, repro, side, options)
    explain.trial(side, trial)
    reproduced = reproduced and trial.passed
  end
  print(reproduced and (repro.faulty and "\nReproduced." or "\nReplayed.") or "\nNOT reproduced.")
  return reproduced
end

--- Runs a reproduction, and explains it only if it goes wrong.
---@param name string
---@param options table
---@return boolean reproduced
local function run_briefly(name, options)
  local path = shipped.path(name)
  local repro = describe(path)
  for _, side in ipairs(SIDES) do
    local trial = run_trial(path, repro, side, options)
    if not trial.passed then
      print("FAILED " .. name)
      explain.trial(side, trial)
      return false
    end
  end
  print("ok     " .. name)
  return true
end

---@param options table
---@return boolean reproduced
local function run_all(options)
  local names, count = shipped.names(), 0
  for _, name in ipairs(names) do
    count = count + (run_briefly(name, options) and 1 or 0)
  end
  print(("%d of %d reproduced"):format(count, #names))
  return count == #names
end

--- Runs the command. An error that it raises ends the program with status 1.
---@param words string[]
---@return integer status
return function(words)
  local parser = make_parser()
  local parsed, options = parser:pparse(words)
  if not parsed or options.all and options.name then
    return usage.reject(parsed and "give a name or --all, not both" or options, parser:get_usage())
  elseif not options.all and not options.name then
    list()
    return 0
  end
  local path, problem
  if options.name then
    path, problem = locate(options.name)
  end
  if problem then
    return usage.reject(problem, parser:get_usage())
  end
  local devices, reason = core.device_count(options.device)
  if devices == 0 then
    error(reason, 0)
  end
  io.stdout:setvbuf("line")
  if path then
    return run_one(path, options) and 0 or 1
  end
  return run_all(options) and 0 or 1
end
