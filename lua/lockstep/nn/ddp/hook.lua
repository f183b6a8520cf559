--- A communication hook written in Lua.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local scope = require("lockstep.scope")

--- A hook is given one of these for each bucket.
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
---@field package started table<integer, { buffer: lk.Tensor, bucket: lk.Bucket, returned: any }>
local Hook = {}
Hook.__index = Hook

---@param index integer
---@param buffer lk.Tensor
function Hook:start(index, buffer)
  self.buckets = index == 1 and self.list_buckets() or self.buckets
  local bucket = {
    buffer = buffer,
    index = index,
    is_last = index == #self.buckets,
    names = self.buckets[index].names,
    group = self.group,
  }
  local returned = scope.in_backward(self.fn, bucket)
  if returned ~= nil and not core.is_tensor(returned) and not (type(returned) == "table" and returned.wait) then
    errors.raise("backward", "a communication hook must return nothing or an async handle, got %s",
      errors.describe(returned))
  end
  self.started[index] = { buffer = buffer, bucket = bucket, returned = returned }
end

---@param index integer
function Hook:finish(index)
  local call = self.started[index]
  self.started[index] = nil
  local result = call and call.returned
  if type(result) == "table" then
    result = result:wait()
  end
  -- A hook that is ported from PyTorch returns the average, and does not write it in place.
  result = core.is_tensor(result) and result:numel() == call.buffer:numel() and result or call and call.bucket.buffer
  if result and not rawequal(result, call.buffer) then
    call.buffer:copy_(result:detach():reshape(call.buffer.shape))
  end
end

---@param fn fun(bucket: lk.Bucket): any
---@param group lk.Group
---@param list_buckets fun(): { names: string[] }[]
---@return lk.CommHook
return function(fn, group, list_buckets)
  return setmetatable({ fn = fn, group = group, list_buckets = list_buckets, buckets = {}, started = {} }, Hook)
end
