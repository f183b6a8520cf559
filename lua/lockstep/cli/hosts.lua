--- Handles the options of `lockstep run` that spread a job over hosts. They are spelt as torchrun spells them.
local core = require("lockstep.core")

local hosts = {}

---@param option string
---@param least integer
---@param most integer
---@return fun(text: string): integer?, string?
local function within(option, least, most)
  return function(text)
    local value = text:find("^%d+$") and math.tointeger(tonumber(text))
    if not value or value < least or value > most then
      return nil, ("%s must be a whole number from %d to %d, got '%s'"):format(option, least, most, text)
    end
    return value
  end
end

---@param text string
---@return string?, string?
local function address(text)
  if text == "" or #text > 255 then
    return nil, "--master-addr must be a host's name or address"
  end
  return text:match("^%[(.*)%]$") or text
end

--- Parses --nnodes. torchrun takes a range of hosts there, and Kubeflow writes a fixed number as a range.
---@param text string
---@return integer?, string?
local function host_count(text)
  local least, most = text:match("^(%d+):(%d+)$")
  if least ~= most then
    return nil, ("--nnodes must be one number, since hosts cannot join or leave a job, got '%s'"):format(text)
  end
  return within("--nnodes", 1, core.max_ranks)(least or text)
end

local node_rank, master_port = within("--node-rank", 0, core.max_ranks - 1), within("--master-port", 1, 65535)

---@param parser table
function hosts.add_options(parser)
  parser:option("--nnodes", "The number of hosts, each with a launcher of its own. Default: 1.")
    :argname("H"):convert(host_count)
  parser:option("--node-rank --node_rank", "This host's number, from 0. Default: 0."):argname("K"):convert(node_rank)
  parser:option("--master-addr --master_addr", "The name or address of host 0. Default: 127.0.0.1.")
    :argname("HOST"):convert(address)
  parser:option("--master-port --master_port", "A free port there. Default: 29500.")
    :argname("PORT"):convert(master_port)
  parser:flag("--standalone", "Run a job of this host alone, whatever PET_ variables or another launcher say.")
  parser:flag("--different-scripts", "Let the hosts run scripts whose bytes differ.")
end

--- Each entry names an option, the environment variable that can replace it, and how to read that variable.
---@alias lk.OptionVariable { [1]: string, [2]: string, [3]: function, default?: any, one_host_only?: boolean }

---@type lk.OptionVariable[]
local PLACE_VARIABLES = {
  { "node_rank", "PET_NODE_RANK", node_rank },
  { "master_addr", "PET_MASTER_ADDR", address },
  { "master_port", "PET_MASTER_PORT", master_port },
  { "master_addr", "PET_RDZV_ENDPOINT", function(text) return address(text:match("^(.*):%d+$") or text) end },
  { "master_port", "PET_RDZV_ENDPOINT", function(text) return master_port(text:match(":(%d+)$") or "29400") end },
}

---@param options table
---@param variables lk.OptionVariable[]
---@return string? problem
local function read_variables(options, variables)
  for _, variable in ipairs(variables) do
    local option, name, convert = table.unpack(variable)
    local text = not options.standalone and os.getenv(name) or ""
    -- Kubeflow restarts the pods of a job on several hosts itself.
    if options[option] == nil and text ~= "" and not (variable.one_host_only and options.nnodes > 1) then
      local value, problem = convert(text)
      if problem then
        return ("%s stands in for an option, and %s"):format(name, problem)
      end
      options[option] = value
    end
    options[option] = options[option] or variable.default
  end
end

--- Fills in what the command line left out: from the PET_ variables, as torchrun does, or else with the defaults.
---@param options table
---@param others lk.OptionVariable[] those of the options that are not about hosts
---@return string? problem
function hosts.complete(options, others)
  if options.standalone and (options.nnodes or 1) > 1 then
    return "--standalone is a job of one host, so it takes no --nnodes"
  end
  local from_variables = not options.nnodes
  local problem = read_variables(options, { { "nnodes", "PET_NNODES", host_count } })
  local launcher, variable, copies = core.outer_launcher()
  if launcher and not (problem or options.nnodes or options.standalone) then
    return ("the launchers disagree: %s has started %d of this command (%s), and each would train alone. For one job, "
      .. "give each --nnodes and its --node-rank, or have %s start `lockstep SCRIPT`. For separate jobs, add "
      .. "--standalone"):format(launcher, copies, variable, launcher)
  end
  options.nnodes = options.nnodes or 1
  problem = problem or read_variables(options, others)
  problem = problem or read_variables(options, options.nnodes > 1 and PLACE_VARIABLES or {})
  if not problem and from_variables and options.nnodes > 1 and not options.node_rank then
    problem = ("PET_NNODES is %d, but nothing says which host this is: set PET_NODE_RANK, or give --node-rank")
      :format(options.nnodes)
  end
  options.node_rank, options.master_port = options.node_rank or 0, options.master_port or 29500
  options.master_addr = options.master_addr or "127.0.0.1"
  return problem
end

--- Returns a message if the options contradict each other.
---@param options table
---@param ranks_each integer
---@return string?
function hosts.problem(options, ranks_each)
  if options.node_rank >= options.nnodes then
    return ("--node-rank must be below --nnodes, which is %d, got %d"):format(options.nnodes, options.node_rank)
  elseif options.nnodes * ranks_each > core.max_ranks then
    return ("a job has at most %d ranks, got %d hosts of %d"):format(core.max_ranks, options.nnodes, ranks_each)
  elseif options.nnodes > 1 and options.max_restarts > 0 then
    return "--max-restarts is for one host only; with --nnodes, have your scheduler restart every host's launcher"
  end
end

--- Returns this launcher's share of the job in the form that core.launch takes, or nil if the job has no other host.
---@param options table
---@param ranks_each integer
---@return table?
function hosts.settings(options, ranks_each)
  if options.nnodes > 1 then
    return { options.node_rank * ranks_each, ranks_each, options.master_port, options.master_addr }
  end
end

return hosts
