--- `lockstep run`: starts a script on several ranks.
local argparse = require("argparse")
local core = require("lockstep.core")
local usage = require("lockstep.cli.usage")

local TAKES_VALUE = { ["-n"] = true, ["--device"] = true, ["--timeout"] = true, ["--check-replicas"] = true }

---@param text string
---@return integer?, string?
local function rank_count(text)
  local count = text:find("^%d+$") and math.tointeger(tonumber(text))
  if not count or count < 1 or count > core.max_ranks then
    return nil, ("-n must be a number of ranks from 1 to %d, got '%s'"):format(core.max_ranks, text)
  end
  return count
end

---@param text string
---@return number?, string?
local function seconds(text)
  local value = tonumber(text)
  if not value or value <= 0 then
    return nil, ("--timeout must be a positive number of seconds, got '%s'"):format(text)
  end
  return value
end

---@param text string
---@return string?, string?
local function device_type(text)
  if text ~= "cpu" and text ~= "cuda" then
    return nil, ("--device must be cpu or cuda, got '%s'"):format(text)
  end
  return text
end

local function make_parser()
  local parser = argparse("lockstep run", "Runs a script on several ranks of this host.")
  parser:option("-n", "The number of ranks. Default: one for each GPU, or one."):argname("N"):convert(rank_count)
  parser:option("--device", "cpu or cuda. Default: cuda if there is a GPU."):convert(device_type)
  parser:option("--timeout", "How long a collective may wait.", "600"):argname("SECONDS"):convert(seconds)
  parser:option("--check-replicas", "Compare the ranks' parameters every N steps."):argname("N"):convert(tonumber)
  parser:flag("--share-gpu", "Let several ranks use one GPU. Slow; for debugging.")
  parser:argument("script", "The Lua script.")
  parser:argument("arg", "Passed to the script."):args("*")
  return parser
end

--- Where the script's name stands. What follows it is the script's, even if it looks like one of these options.
---@param words string[]
---@return integer
local function script_position(words)
  local position = 1
  while words[position] and words[position]:find("^%-.") and words[position - 1] ~= "--" do
    position = position + (TAKES_VALUE[words[position]] and 2 or 1)
  end
  return position
end

--- The numbers of ranks and of GPUs, or nil and why the job cannot have what it asks for.
---@param options table
---@return integer?, integer|string|nil
local function place_ranks(options)
  if options.device == "cpu" then
    return options.n or 1, 0
  end
  local gpus, reason = core.device_count("cuda")
  if gpus == 0 and options.device == "cuda" then
    return nil, reason
  elseif gpus > 0 and (options.n or gpus) > gpus and not options.share_gpu then
    return nil, ("%d ranks need %d GPUs, but there %s; use --device cpu, or --share-gpu to debug with shared ones")
      :format(options.n, options.n, gpus == 1 and "is 1" or "are " .. gpus)
  end
  return options.n or math.max(gpus, 1), gpus
end

---@param words string[]
---@return integer status
return function(words)
  local parser, position = make_parser(), script_position(words)
  local parsed, options = parser:pparse(table.move(words, 1, position, 1, {}))
  local problem = not parsed and options or usage.script_problem(options.script)
  if problem then
    return usage.reject(problem, parser:get_usage())
  end
  local ranks, gpus = place_ranks(options)
  if not ranks then
    io.stderr:write(("lockstep: %s\n"):format(gpus))
    return 1
  end
  local script <close> = io.open(options.script)
  if not (script and script:seek("end")) or options.script == "/dev/stdin" then
    return usage.reject("every rank reads the script, so it must be a file and not a pipe", parser:get_usage())
  end
  local command = table.move(words, position, #words, 3, { core.program_path(), "--" })
  return core.launch(command, { ranks = ranks, gpus = gpus, timeout = options.timeout, check_replicas = options.check_replicas or 0 })
end
