--- The options of `lockstep run` that spread a job over hosts. They are spelt as torchrun spells them.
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

---@param parser table
function hosts.add_options(parser)
  parser:option("--nnodes", "The number of hosts, each with a launcher of its own.", "1")
    :argname("H"):convert(within("--nnodes", 1, core.max_ranks))
  parser:option("--node-rank --node_rank", "This host's number, from 0.", "0")
    :argname("K"):convert(within("--node-rank", 0, core.max_ranks - 1))
  parser:option("--master-addr --master_addr", "The name or address of host 0.", "127.0.0.1")
    :argname("HOST"):convert(address)
  parser:option("--master-port --master_port", "A free port there.", "29500")
    :argname("PORT"):convert(within("--master-port", 1, 65535))
end

--- What is wrong with the options together, if anything.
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

--- This launcher's share of the job as core.launch takes it, or nil if it has all.
---@param options table
---@param ranks_each integer
---@return table?
function hosts.settings(options, ranks_each)
  if options.nnodes > 1 then
    return { options.node_rank * ranks_each, ranks_each, options.master_port, options.master_addr }
  end
end

return hosts
