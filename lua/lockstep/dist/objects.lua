--- Collectives on plain Lua data. Each is one all_gather of bytes.
local calls = require("lockstep.dist.calls")
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local serialise = require("lockstep.dist.serialise")

local objects = {}

--- A value that cannot be sent travels as its reason, so that every rank fails and they stay in step.
---@param name string
---@param value any
---@param group lk.Group
---@param purpose string
---@param async? boolean
---@return fun(): any[] finish
local function start(name, value, group, purpose, async)
  local encoded, reason = serialise.encode(value)
  local message = encoded and "+" .. encoded or "!" .. reason
  local sent = core.from_bytes(message, { #message }, "uint8")
  local work = calls.start(sent, "all_gather", group, nil, nil, async, purpose)
  local received, sizes
  return function()
    if not received then
      received, sizes = calls.wait(sent, work, true)
    end
    local bytes, values, at = core.to_bytes(received), {}, 1
    for member, size in ipairs(sizes) do
      if bytes:sub(at, at) == "!" then
        errors.raise(name, "on rank %d, %s", group:ranks()[member], bytes:sub(at + 1, at + size - 1))
      end
      values[member] = serialise.decode(bytes:sub(at + 1, at + size - 1))
      at = at + size
    end
    return values
  end
end

--- Returns every member's value. It is for the library's own use.
---@param name string
---@param value any
---@param group lk.Group
---@param purpose string
---@return any[]
function objects.exchange(name, value, group, purpose)
  return start(name, value, group, purpose)()
end

--- Every rank's plain data and tensors, as an array in which a rank's value is at [rank + 1].
---@param value any
---@param options? { group?: lk.Group, async?: boolean }
---@return any
function objects.all_gather_object(value, options)
  local name = "all_gather_object"
  local given = check.options(name, options, { group = groups.kind, async = check.boolean })
  local finish = start(name, value, groups.or_world(given.group), name, given.async)
  return given.async and { wait = core.entry(finish) } or finish()
end

--- The value of `src`, on every rank.
---@usage dist.broadcast_object(value, { src = 0, group, async })
---@param value any
---@param options? { src?: integer, group?: lk.Group, async?: boolean }
---@return any
function objects.broadcast_object(value, options)
  local name = "broadcast_object"
  local given = check.options(name, options, { src = check.integer, group = groups.kind, async = check.boolean })
  local group = groups.or_world(given.group)
  local ranks, source = group:ranks(), nil
  for member, rank in ipairs(ranks) do
    source = source or rank == (given.src or rank) and member or nil
  end
  if not source then
    errors.raise(name, "src %d is not in the group, whose ranks are %s", given.src, table.concat(ranks, ", "))
  end
  if group:rank() + 1 ~= source then
    value = nil
  end
  local gathered = start(name, value, group, ("%s from rank %d"):format(name, ranks[source]), given.async)
  local function finish()
    return gathered()[source]
  end
  return given.async and { wait = core.entry(finish) } or finish()
end

return objects
