--- `lockstep run` and `lockstep shell` start several ranks, for a script or for a prompt.
local argparse = require("argparse")
local core = require("lockstep.core")
local hosts = require("lockstep.cli.hosts")
local usage = require("lockstep.cli.usage")

local TAKES_NO_VALUE = {
  ["--share-gpu"] = true,
  ["--post-mortem"] = true,
  ["--help"] = true,
  ["-h"] = true,
  ["--"] = true,
  ["--different-scripts"] = true,
  ["--standalone"] = true,
  ["--no-python"] = true,
  ["--no_python"] = true,
}

---@param text string
---@return integer|"gpu"|"auto"|nil, string?
local function rank_count(text)
  if text == "gpu" or text == "auto" then
    return text
  elseif text == "cpu" then
    return math.min(core.get_num_threads(), core.max_ranks)
  end
  local count = text:find("^%d+$") and math.tointeger(tonumber(text))
  if not count or count < 1 or count > core.max_ranks then
    return nil, ("-n must be a number of ranks from 1 to %d, got '%s'"):format(core.max_ranks, text)
  end
  return count
end

---@param option string
---@return fun(text: string): number?, string?
local function seconds(option)
  return function(text)
    local value = tonumber(text)
    if not value or value <= 0 then
      return nil, ("%s must be a positive number of seconds, got '%s'"):format(option, text)
    end
    return value
  end
end

---@param option string
---@param least integer
---@return fun(text: string): integer?, string?
local function whole_number(option, least)
  return function(text)
    local value = text:find("^%d+$") and math.tointeger(tonumber(text))
    if not value or value < least then
      return nil, ("%s must be a whole number, at least %d, got '%s'"):format(option, least, text)
    end
    return value
  end
end

---@param option string
---@return fun(text: string): string?, string?
local function path(option)
  return function(text)
    if text == "" then
      return nil, option .. " needs a path"
    end
    return text
  end
end

--- torchrun's environment variables can replace these options. hosts.lua has those that place this host.
local FROM_VARIABLES = {
  { "n", "PET_NPROC_PER_NODE", rank_count },
  { "max_restarts", "PET_MAX_RESTARTS", whole_number("--max-restarts", 0), default = 0, one_host_only = true },
  { "log_dir", "PET_LOG_DIR", path("--log-dir") },
}

---@param is_shell boolean
local function make_parser(is_shell)
  local parser = is_shell and argparse("lockstep shell",
      "Opens a prompt on several ranks, after the script if there is one.")
    or argparse("lockstep run", "Runs a script on several ranks.")
  parser:option("-n --nproc-per-node --nproc_per_node", "The ranks of this host. Default: one for each GPU, or one.")
    :target("n"):argname("N"):convert(rank_count)
  parser:option("--device", "cpu or cuda. Default: cuda if there is a GPU."):convert(usage.device_type)
  parser:option("--timeout", "How long a collective may wait.", "600"):argname("S"):convert(seconds("--timeout"))
  parser:option("--slow-after", "When to say who is late.", "30"):argname("S"):convert(seconds("--slow-after"))
  parser:option("--max-restarts --max_restarts", "How often to start a failed job again. Default: 0.")
    :argname("N"):convert(whole_number("--max-restarts", 0))
  parser:option("--log-dir --log_dir", "Also write each rank's output to DIR/rank-R.log.")
    :argname("DIR"):convert(path("--log-dir"))
  parser:option("--trace", "Write a trace of all ranks, for Perfetto."):argname("FILE"):convert(path("--trace"))
  parser:option("--check-replicas", "Also hash every DDP parameter whole after every Nth step.")
    :argname("N"):convert(whole_number("--check-replicas", 1))
  parser:option("--fault", "Inject a fault: kill:rank=1,at=3 or stall:rank=0,collective=barrier or "
    .. "delay:rank=1,seconds=2."):argname("FAULT"):count("0-" .. core.max_faults):overwrite(false)
  parser:flag("--share-gpu", "Let several ranks use one GPU. Slow; for debugging.")
  parser:flag("--post-mortem", "Open a prompt where a rank raises an error.")
  if not is_shell then
    parser:flag("--no-python --no_python", "The script is a program that uses the C API. It is looked for on PATH.")
  end
  hosts.add_options(parser)
  parser:argument("script", "The Lua script."):args(is_shell and "?" or 1)
  parser:argument("arg", "Passed to the script."):args("*")
  return parser
end

--- Returns the position of the script's name. The words after it are the script's, even if they look like our options.
---@param words string[]
---@return integer
local function script_position(words)
  local position = 1
  while words[position] and words[position]:find("^%-.") and words[position - 1] ~= "--" do
    local word = words[position]
    local stands_alone = TAKES_NO_VALUE[word] or word:find("=") or word:find("^%-n.")
    position = position + (stands_alone and 1 or 2)
  end
  return position
end

--- Returns the numbers of ranks and of GPUs, or nil and why the job cannot have what it asks for.
---@param options table
---@return integer?, integer|string|nil
local function place_ranks(options)
  local count, device = math.tointeger(options.n), options.n == "gpu" and "cuda" or options.device
  local gpus, reason = 0, nil
  if device == "cuda" then
    gpus, reason = core.device_count("cuda")
  elseif not device then
    gpus, reason = core.default_gpu_count()
  end
  if options.n == "auto" and gpus == 0 then
    count = math.tointeger((rank_count("cpu")))
  end
  if reason then
    return nil, reason
  elseif gpus > 0 and (count or gpus) > gpus and not options.share_gpu then
    return nil, ("%d ranks need %d GPUs, but there %s; use --device cpu, or --share-gpu to debug with shared ones")
      :format(count, count, gpus == 1 and "is 1" or "are " .. gpus)
  end
  return count or math.max(gpus, 1), gpus
end

---@param texts string[]
---@param ranks integer
---@return lk.Fault[]
local function parse_faults(texts, ranks)
  local faults = {}
  for index, text in ipairs(texts) do
    faults[index] = require("lockstep.dist.fault_plan").parse(text, ranks)
  end
  return faults
end

---@param options table
---@param is_shell boolean
---@return string?
local function find_problem(options, is_shell)
  if is_shell and options.max_restarts > 0 then
    return "a shell is not restarted, so it takes no --max-restarts"
  elseif (is_shell or options.post_mortem) and options.nnodes > 1 and (os.getenv("LOCKSTEP_TOKEN") or "") == "" then
    return "a prompt sends code to the other hosts, so it needs the same secret in LOCKSTEP_TOKEN on each"
  elseif options.no_python and (options.post_mortem or options.check_replicas) then
    return ("%s needs a Lua script, so it cannot go with --no-python")
      :format(options.post_mortem and "--post-mortem" or "--check-replicas")
  elseif not options.script or options.no_python then
    return nil
  end
  local problem = usage.script_problem(options.script)
  local script <close> = not problem and io.open(options.script) or nil
  if not problem and (not (script and script:seek("end")) or options.script == "/dev/stdin") then
    return "every rank reads the script, so it must be a file and not a pipe"
  end
  return problem
end

--- Returns the command that each rank runs, and the command that runs the prompt.
---@param script string[] its path and arguments, or nothing
---@param is_shell boolean
---@param options table
---@return string[], string[]
local function commands(script, is_shell, options)
  local status <close> = assert(io.open("/proc/self/stat"))
  local rank = { core.program_path(), is_shell and "--for-shell" or options.post_mortem and "--post-mortem" or "--" }
  if options.different_scripts then
    table.insert(rank, 2, "--different-scripts")
  end
  local prompt = { core.program_path(), "attach", "--for", is_shell and "shell" or "stop", tostring(status:read("n")) }
  prompt.is_shell = is_shell
  table.move(script, 1, is_shell and #script or 0, #prompt + 1, prompt)
  return options.no_python and script or table.move(script, 1, #script, #rank + 1, rank), prompt
end

---@param words string[]
---@param is_shell boolean
---@return integer status
return function(words, is_shell)
  core.prepare_launch()
  local parser, position = make_parser(is_shell), script_position(words)
  local parsed, options = parser:pparse(table.move(words, 1, position, 1, {}))
  local problem = not parsed and options or hosts.complete(options, FROM_VARIABLES) or find_problem(options, is_shell)
  if problem then
    return usage.reject(problem, parser:get_usage())
  end
  local ranks, gpus = place_ranks(options)
  if not ranks then
    io.stderr:write(("lockstep: %s\n"):format(gpus))
    return 1
  end
  problem = hosts.problem(options, ranks)
  if problem then
    return usage.reject(problem, parser:get_usage())
  end
  local world_size = options.nnodes * ranks
  local understood, faults = pcall(parse_faults, options.fault, world_size)
  if not understood then
    return usage.reject(faults --[[@as string]], parser:get_usage())
  end
  local command, prompt = commands(table.move(words, position, #words, 1, {}), is_shell, options)
  local status, reason = core.launch(command, faults, hosts.settings(options, ranks), prompt, {
    ranks = world_size,
    gpus = gpus,
    timeout = options.timeout,
    max_restarts = options.max_restarts,
    log_dir = options.log_dir,
    trace = options.trace,
    check_replicas = options.check_replicas or 0,
    slow_after = options.slow_after,
  })
  if reason then
    io.stderr:write(("lockstep: %s\n"):format(reason))
  end
  return status
end
