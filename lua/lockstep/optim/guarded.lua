--- Runs a script's `update` on a GPU. The host queues the update before it knows whether the backward failed or gave a
--- NaN. Fused kernels then do nothing, but ordinary ops run, so a kernel queued after them puts back what they wrote.
local core = require("lockstep.core")
local defer = require("lockstep.defer")
local ops = require("lockstep.ops")

--- This holds a parameter's weights and state as they were before its update.
---@class lk.Backup
---@field device string
---@field fields table<table, table> a shallow copy of each table
---@field copies table<lk.Tensor, lk.Tensor> of the tensors on the device
---@field versions table<lk.Tensor, integer>

---@param backup lk.Backup
---@param value any
local function add(backup, value)
  if core.is_tensor(value) then
    if not backup.copies[value] and not core.is_freed(value) and value.device == backup.device then
      backup.copies[value] = ops.empty(value.shape, { dtype = value.dtype, device = value.device }):copy_(value)
      backup.versions[value] = core.version(value)
    end
  elseif type(value) == "table" and not backup.fields[value] then
    local fields = {}
    backup.fields[value] = fields
    for key, entry in next, value do
      fields[key] = entry
      add(backup, entry)
    end
  end
end

---@param backup lk.Backup
---@param tensor lk.Tensor
---@return boolean
local function was_written(backup, tensor)
  return not core.is_freed(tensor) and core.version(tensor) ~= backup.versions[tensor]
end

---@param a lk.Tensor
---@param b lk.Tensor
---@return boolean
local function are_alike(a, b)
  return a.dtype == b.dtype and table.concat(a.shape, ",") == table.concat(b.shape, ",")
end

--- Finds what the update assigned. A tensor that replaces one like it can be given that one's values.
---@param backup lk.Backup
---@param holder table
---@param found { seen: table<table, true>, assigned: boolean?, has_new_tensor: boolean? }
local function guard_assignments(backup, holder, found)
  local before = backup.fields[holder] or {}
  found.seen[holder] = true
  for key in next, before do
    found.assigned = found.assigned or holder[key] == nil
  end
  for key, value in next, holder do
    local is_new = not rawequal(before[key], value)
    found.assigned = found.assigned or is_new
    if type(value) == "table" and not found.seen[value] then
      guard_assignments(backup, value, found)
    elseif is_new and core.is_tensor(value) and not backup.copies[value] and value.device == backup.device then
      local copy = backup.copies[before[key]]
      if copy and are_alike(copy, value) and value:is_contiguous() then
        core.restore_if_failed(value, copy)
      else
        found.has_new_tensor = true
      end
    end
  end
end

---@param backup lk.Backup
local function undo(backup)
  for holder, fields in next, backup.fields do
    for key in next, holder do
      holder[key] = nil
    end
    for key, value in next, fields do
      holder[key] = value
    end
  end
  for tensor, copy in next, backup.copies do
    if was_written(backup, tensor) then
      tensor:copy_(copy)
    end
  end
end

---@param backup lk.Backup
---@param state table
---@param update fun()
local function run(backup, state, update)
  update()
  local found = { seen = {} }
  guard_assignments(backup, state, found)
  for tensor, copy in next, backup.copies do
    if was_written(backup, tensor) then
      core.restore_if_failed(tensor, copy)
    end
  end
  if found.assigned then
    core.interrupt_for_update()
  end
  -- State that has just been made has no earlier value. That is rare, so the host waits to learn of a failure.
  if found.has_new_tensor then
    core.synchronize(backup.device)
  end
end

---@param weights lk.Tensor
---@param state table
---@param update fun()
return function(weights, state, update)
  local backup, has_finished = { device = weights.device, fields = {}, copies = {}, versions = {} }, false
  add(backup, weights)
  add(backup, state)
  -- A wait inside the update may raise the failure, and no later kernel would then know of it.
  local _ <close> = defer(function()
    if not has_finished then
      undo(backup)
    end
    for _, copy in next, backup.copies do
      copy:free()
    end
  end)
  run(backup, state, update)
  has_finished = true
end
