--- Answers :buckets on one rank.
local core = require("lockstep.core")
local lines = require("lockstep.shell.agent.lines")
local registry = require("lockstep.nn.registry")
local size_text = require("lockstep.shell.agent.size_text")

---@param names string[]
---@return string
local function name_list(names)
  return table.concat(names, ", ", 1, math.min(#names, 8)) .. (#names > 8 and (" and %d more"):format(#names - 8) or "")
end

---@param ddp lk.DDP
---@return string
local function describe_buckets(ddp)
  local parameters, text = {}, {}
  for name, parameter in ddp:named_parameters() do
    parameters[name] = parameter
  end
  local has_map, used = pcall(ddp.used_map, ddp)
  local counts, most = {}, 0
  for index, bucket in ipairs(ddp:buckets()) do
    text[#text + 1] = ("bucket %d, %s"):format(index, size_text(bucket.bytes))
    local states = { reduced = {}, ready = {}, missing = {}, frozen = {} }
    for _, name in ipairs(bucket.names) do
      local parameter, count = parameters[name], has_map and used[name] or 0
      local state = core.is_unreduced(parameter) and "ready" or parameter.grad and "reduced"
        or parameter.requires_grad and "missing" or "frozen"
      table.insert(states[state], name)
      counts[count], most = counts[count] or {}, math.max(most, count)
      table.insert(counts[count], name)
    end
    for _, state in ipairs({ "reduced", "ready", "missing", "frozen" }) do
      text[#text + 1] = #states[state] > 0 and ("  %s: %s"):format(state, name_list(states[state])) or nil
    end
  end
  text[#text + 1] = not has_map and "used map: being summed" or ddp:stats().reductions == 0
    and "used map: nothing has been reduced" or "used map of the last reduction"
  for count = has_map and ddp:stats().reductions > 0 and most or -1, 0, -1 do
    text[#text + 1] = counts[count] and ("  %d rank%s: %s"):format(count, count == 1 and "" or "s",
      name_list(counts[count])) or nil
  end
  return table.concat(text, "\n")
end

return function(request)
  return lines.evaluate(request, function(value)
    if not (registry.is_module(value) and value.used_map) then
      error(("%s is not a DDP wrapper"):format(request.source), 0)
    end
    return { text = describe_buckets(value) }
  end)
end
