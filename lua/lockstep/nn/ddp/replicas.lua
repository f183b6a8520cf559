--- Making the ranks' copies of a model equal, and checking that they still are.
local calls = require("lockstep.dist.calls")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local objects = require("lockstep.dist.objects")
local ops = require("lockstep.ops")
local ordered_pairs = require("lockstep.pairs")

local replicas = {}

--- Tensors with fewer elements travel together, since a call would cost more than the copying.
local LARGE = 1 << 15

--- Overwrites the tensors with those of `source`, outside any graph.
---@param tensors lk.Tensor[]
---@param group lk.Group
---@param source integer
---@param purpose string
function replicas.broadcast(tensors, group, source, purpose)
  local batches, by_kind = {}, {}
  for i, tensor in ipairs(tensors) do
    local kind = tensor:numel() < LARGE and tensor.dtype .. tensor.device or i
    if not by_kind[kind] then
      by_kind[kind] = {}
      batches[#batches + 1] = by_kind[kind]
    end
    table.insert(by_kind[kind], tensor:detach())
  end
  for _, batch in ipairs(batches) do
    local rows = {}
    for i, tensor in ipairs(batch) do
      rows[i] = #batch > 1 and tensor:reshape({ tensor:numel() }) or nil
    end
    local joined, first = #batch > 1 and ops.cat(rows, 1) or batch[1], 1
    calls.run(joined, "broadcast", group, source, purpose)
    for _, tensor in ipairs(#batch > 1 and core.job_rank() ~= source and batch or {}) do
      if tensor:numel() > 0 then
        tensor:copy_(joined:narrow(1, first, tensor:numel()):reshape(tensor.shape))
        first = first + tensor:numel()
      end
    end
  end
end

--- After a mismatch on the CPU the ranks are still in step, and can find the buffer whose shape differs.
---@param model lk.WrappedModel
---@param group lk.Group
local function name_unequal_buffer(model, group)
  local own = {}
  for name, buffer in model.module:named_buffers() do
    own[name] = ("%s [%s]"):format(buffer.dtype, table.concat(buffer.shape, ", "))
  end
  local has_answers, all = pcall(objects.exchange, "DDP", own, group, "finding the buffer that differs")
  for member, other in ipairs(has_answers and all or {}) do
    for _, names in ipairs({ all[1], other }) do
      for name in ordered_pairs(names) do
        if other[name] ~= all[1][name] then
          errors.raise("DDP", "buffer %s is %s on rank %d but %s on rank %d, so it cannot be broadcast; if each rank "
            .. "should keep its own buffers, wrap with broadcast_buffers = false", name, all[1][name] or "absent",
            group:ranks()[1], other[name] or "absent", group:ranks()[member])
        end
      end
    end
  end
end

--- A buffer that a live graph has saved gets fresh memory, so that the graph keeps the value that it used.
---@param model lk.WrappedModel
---@param group lk.Group
---@param source integer
function replicas.broadcast_buffers(model, group, source)
  local buffers = model:buffers()
  if #buffers == 0 or group:size() == 1 then
    return
  end
  for _, buffer in ipairs(core.job_rank() ~= source and buffers or {}) do
    core.spare_saved(buffer)
  end
  local purpose = "DDP's buffers, which broadcast_buffers = false leaves alone"
  local sent, failure = pcall(replicas.broadcast, buffers, group, source, purpose)
  if not sent then
    if select(2, tostring(failure):gsub(purpose, "")) > 1 then
      name_unequal_buffer(model, group)
    end
    error(failure, 0)
  end
end

---@param model lk.WrappedModel
---@param group lk.Group
---@param source integer
function replicas.broadcast_parameters(model, group, source)
  local tensors = {}
  for i, entry in ipairs(model.parameters) do
    tensors[i] = entry.value
  end
  replicas.broadcast(tensors, group, source, "DDP's parameters")
end

--- The members that hold the commonest value, the first of which is returned, and those that do not.
---@param values any[]
---@param ranks integer[]
---@return integer usual a member
---@return integer[] outliers ranks
local function find_outliers(values, ranks)
  local counts, usual, outliers = {}, 1, {}
  for _, value in ipairs(values) do
    counts[value] = (counts[value] or 0) + 1
  end
  for member, value in ipairs(values) do
    usual = counts[value] > counts[values[usual]] and member or usual
  end
  for member, value in ipairs(values) do
    outliers[#outliers + 1] = value ~= values[usual] and ranks[member] or nil
  end
  return usual, outliers
end

--- Raises on every rank, naming the first parameter whose bits differ.
---@param model lk.WrappedModel
---@param group lk.Group
---@param steps integer
function replicas.check(model, group, steps)
  local own, ranks = {}, group:ranks()
  for i, entry in ipairs(model.parameters) do
    own[i] = core.fingerprint(entry.value)
  end
  local all = objects.exchange("DDP", own, group, "--check-replicas")
  for i, entry in ipairs(model.parameters) do
    local digests = {}
    for member = 1, #all do
      digests[member] = all[member][i]
    end
    local usual, outliers = find_outliers(digests, ranks)
    if #outliers > 0 then
      errors.raise("--check-replicas", "after %d step%s the replicas have drifted: parameter %s on rank%s %s differs "
        .. "from that on rank %d", steps, steps == 1 and "" or "s", entry.name, #outliers > 1 and "s" or "",
        table.concat(outliers, ", "), ranks[usual])
    end
  end
end

return replicas
