--- Tells core/ddp/means.c which Loader's batch a forward is for, since a loss that it cannot weigh is an error only if
--- that batch's shares differ.
local batches = require("lockstep.data.batches")
local core = require("lockstep.core")

local means = {}

--- How many batches had been drawn at the last forward, and which of them it was for.
local seen = 0
---@type lk.SharedBatch?
local drawn
--- What core was last told.
---@type lk.SharedBatch?
local told

---@param batch lk.SharedBatch
---@return boolean
local function is_suspect(batch)
  return batch.is_uneven and not batch.loader.allows_uneven
end

--- A step may draw from several Loaders, and then the one that is most likely to mislead counts.
---@return lk.SharedBatch?
local function current_batch()
  if batches.count == seen + 1 then
    seen, drawn = batches.count, batches.latest
  elseif batches.count > seen then
    drawn = nil
    for _, batch in ipairs(batches.since(seen)) do
      drawn = drawn and is_suspect(drawn) and drawn or batch
    end
    seen = batches.count
  end
  return drawn and drawn.is_current and drawn or nil
end

--- For each forward that records a graph.
---@param input any its first argument, which leads to the batch even if the script collected the epoch beforehand
function means.note_forward(input)
  local batch = current_batch()
  if not (batch and is_suspect(batch)) then
    batch = input ~= nil and batches.of[input] or batch
  end
  if batch == told then
    return
  end
  told = batch
  if batch then
    core.set_batch_share(batch.own_rows, batch.is_uneven, batch.loader.allows_uneven, batch.loader.where)
  else
    core.set_batch_share()
  end
end

return means
