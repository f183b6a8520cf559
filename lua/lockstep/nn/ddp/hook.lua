--- A communication hook written in Lua.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local scope = require("lockstep.scope")

--- What a hook is given.
---@class lk.Bucket
---@field buffer lk.Tensor the gradients, end to end, to be averaged in place
---@field index integer from 1, in launch order
---@field is_last boolean
---@field names string[] of its parameters, in the buffer's order
---@field group lk.Group the ranks to average over

---@class lk.CommHook
---@field package fn fun(bucket: lk.Bucket): any
---@field package group lk.Group
---@field package list_buckets fun(): { names: string[] }[]
---@field package buckets { names: string[] }[]
---@field package started table<integer, { buffer: lk.Tensor, lent: lk.Tensor, version: integer, returned: any }>
local Hook = {}
Hook.__index = Hook

---@param index integer
---@param buffer lk.Tensor
function Hook:start(index, buffer)
  self.buckets = index == 1 and self.list_buckets() or self.buckets
  local version, lent = core.version(buffer), buffer:detach()
  local returned = scope.in_backward(self.fn, {
    buffer = lent,
    index = index,
    is_last = index == #self.buckets,
    names = self.buckets[index].names,
    group = self.group,
  })
  if returned ~= nil and not core.is_tensor(returned) and not (type(returned) == "table" and returned.wait) then
    errors.raise("backward", "a communication hook must return nothing or an async handle, got %s",
      errors.describe(returned))
  end
  self.started[index] = { buffer = buffer, lent = lent, version = version, returned = returned }
end

---@param index integer
function Hook:finish(index)
  local call = self.started[index]
  self.started[index] = nil
  local result = call.returned
  if type(result) == "table" then
    result = result:wait()
  end
  -- PyTorch takes the gradients from what a hook returns. Here that would leave each rank with its own.
  if core.is_tensor(result) and core.version(call.buffer) == call.version and result ~= call.lent then
    errors.raise("backward", "a communication hook gave a new tensor and left bucket.buffer as it was; it must average "
      .. "in place, or end with bucket.buffer:copy_(result)")
  end
end

---@param fn fun(bucket: lk.Bucket): any
---@param group lk.Group
---@param list_buckets fun(): { names: string[] }[]
---@return lk.CommHook
return function(fn, group, list_buckets)
  return setmetatable({ fn = fn, group = group, list_buckets = list_buckets, buckets = {}, started = {} }, Hook)
end
