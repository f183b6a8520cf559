--- Notices the buffers whose updates a broadcast would lose. A buffer counts as updated if forward writes it, or if it
--- is written repeatedly. A single write, as in loading it, does not count, and the first rank's value wins.
local core = require("lockstep.core")
local running_statistics = require("lockstep.nn.running_statistics")

---@class lk.WatchedBuffer
---@field field lk.BufferField
---@field tensor? lk.Tensor with `version`, what the field held when it was last looked at
---@field version? integer
---@field is_written? boolean since the last broadcast
---@field is_written_outside? boolean since then, other than by a forward that builds a graph
---@field writes integer the reductions that have found it written
---@field is_updated_by_forward? boolean

---@class lk.BufferWatch
---@field buffers lk.WatchedBuffer[]
---@field package model lk.WrappedModel
---@field package fields lk.BufferField[]? from which `buffers` was made
local Watch = {}
Watch.__index = Watch

local BATCH_NORM_KEYS = { running_mean = true, running_var = true, num_batches_tracked = true }

---@package
function Watch:refresh()
  local fields = self.model:fields_of_buffers()
  if fields == self.fields then
    return
  end
  local known = {}
  for _, buffer in ipairs(self.buffers) do
    known[buffer.field.name] = buffer
  end
  self.fields, self.buffers = fields, {}
  for _, field in ipairs(fields) do
    if not (BATCH_NORM_KEYS[field.key] and field.holder.reset_running_stats and field.holder.pooling) then
      local buffer = known[field.name] or { writes = 0 }
      buffer.field, self.buffers[#self.buffers + 1] = field, buffer
    end
  end
end

--- Returns whether the buffer has been written or replaced since it was last looked at.
---@param buffer lk.WatchedBuffer
---@return boolean
local function look_at(buffer)
  local tensor = rawget(buffer.field.holder, buffer.field.key)
  tensor = core.is_tensor(tensor) and not core.is_freed(tensor) and tensor or nil
  local version = tensor and core.version(tensor)
  local has_changed = not rawequal(tensor, buffer.tensor) or version ~= buffer.version
  buffer.tensor, buffer.version, buffer.is_written = tensor, version, buffer.is_written or has_changed
  return has_changed
end

---@return lk.BufferWatch? guard to be closed when the forward ends
function Watch:enter_forward()
  self:refresh()
  for i = 1, #self.buffers do
    local buffer = self.buffers[i]
    buffer.is_written_outside = look_at(buffer) or buffer.is_written_outside
  end
  return self.buffers[1] and self
end

function Watch:__close()
  self:refresh()
  for _, buffer in ipairs(self.buffers) do
    buffer.is_updated_by_forward = look_at(buffer) or buffer.is_updated_by_forward
  end
end

--- Gives the monitor the buffers for the coming reduction.
---@param monitor lk.Monitor
---@param source integer the rank whose buffers are about to be broadcast
function Watch:give(monitor, source)
  self:refresh()
  for i, buffer in ipairs(self.buffers) do
    look_at(buffer)
    buffer.writes = buffer.writes + (buffer.is_written and 1 or 0)
    if buffer.tensor and not running_statistics[buffer.tensor] then
      local is_updated = buffer.is_written and (buffer.is_updated_by_forward or buffer.writes > 1)
      -- A rank that has evaluated alone has updated it more often, whether or not its rows come into it.
      local has_extra_updates = buffer.is_updated_by_forward and buffer.is_written_outside
      monitor:add_buffer(i, buffer.field.name, buffer.tensor, is_updated and core.job_rank() ~= source or false,
        has_extra_updates)
    end
  end
end

--- This must follow a broadcast, so that its writes are not taken for the script's.
function Watch:note_broadcast()
  for _, buffer in ipairs(self.buffers) do
    look_at(buffer)
    buffer.is_written, buffer.is_written_outside = false, false
  end
end

local buffers = {}

---@param model lk.WrappedModel
---@return lk.BufferWatch
function buffers.watch(model)
  local self = setmetatable({ model = model, buffers = {} }, Watch)
  self:refresh()
  self:note_broadcast()
  return self
end

return buffers
