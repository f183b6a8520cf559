--- Tells core/ddp/means.c which Loader's batch a forward is for, since a loss that it cannot weigh is an error only if
--- that batch's shares differ.
local batches = require("lockstep.data.batches")
local core = require("lockstep.core")

local means = {}

--- How many batches had been drawn at the last forward, which of them it was for, and what core was last told. These
--- are fields, since Lua's collector takes whatever is assigned to an old upvalue for old, and frees it only rarely.
---@type { seen: integer, drawn: lk.SharedBatch?, told: lk.SharedBatch? }
local last = { seen = 0 }

---@param batch lk.SharedBatch
---@return boolean
local function is_suspect(batch)
  return batch.is_uneven and not batch.loader.allows_uneven
end

--- A step may draw from several Loaders, and then the one that is most likely to mislead counts.
---@return lk.SharedBatch?
local function current_batch()
  if batches.count == last.seen + 1 then
    last.seen, last.drawn = batches.count, batches.latest
  elseif batches.count > last.seen then
    last.drawn = nil
    for _, batch in ipairs(batches.since(last.seen)) do
      last.drawn = last.drawn and is_suspect(last.drawn) and last.drawn or batch
    end
    last.seen = batches.count
  end
  return last.drawn and last.drawn.is_current and last.drawn or nil
end

--- A script that loads ahead and then converts a batch, as by moving it to a GPU, leaves only its rows to know it by.
--- A wrong guess does no harm, since each rank gives its true rows, and ranks whose rows are equal always pass.
---@param input any
---@return lk.SharedBatch?
local function guess_batch(input)
  local uneven = batches.latest_uneven
  if not (uneven and is_suspect(uneven) and core.is_tensor(input) and input:dim() > 0) then
    return nil
  elseif #input == uneven.own_rows then
    return uneven
  end
  local told = last.told
  return told and not told.is_uneven and told.own_rows == #input and told
    or { own_rows = #input, is_uneven = false, loader = uneven.loader }
end

--- This is called for each forward that builds a graph.
---@param input any its first argument, which leads to the batch even if the script collected the epoch beforehand
function means.note_forward(input)
  local batch = current_batch()
  if not (batch and is_suspect(batch)) then
    batch = input ~= nil and batches.uneven_of[input] or batch or guess_batch(input)
  end
  if batch == last.told then
    return
  end
  last.told = batch
  if batch then
    core.set_batch_share(batch.own_rows, batch.is_uneven, batch.loader.allows_uneven, batch.loader.where)
  else
    core.set_batch_share()
  end
end

return means
