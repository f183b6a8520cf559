--- This is dist.global_mean.
local calls = require("lockstep.dist.calls")
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local ops = require("lockstep.ops")

local amount = check.kind("a tensor or a number", function(value)
  return type(value) == "number" or core.is_tensor(value)
end)

--- The mean over all ranks' items, from this rank's sum and number of items. As a loss under DDP, it gives the
--- gradient of one process on all the items. A number as `sum` gives a number.
---@param sum lk.Tensor|number
---@param count number|lk.Tensor
---@param options? { group?: lk.Group }
---@return any mean
return function(sum, count, options)
  local group = groups.resolve("global_mean", options)
  local function as_row(what, value, device)
    check.argument("global_mean", what, value, amount)
    local tensor = core.is_tensor(value) and value or ops.full({}, value, { dtype = "float64", device = device })
    return tensor:to("float64", device):reshape({ 1, -1 })
  end
  local device = core.is_tensor(sum) and sum --[[@as lk.Tensor]].device or core.job_device()
  local sums, counts = as_row("sum", sum, device), as_row("count", count, device):detach()
  if counts:numel() ~= 1 or type(count) == "number" and not check.non_negative.accepts(count) then
    errors.raise("global_mean", "count must be one number that is not negative, got %s", errors.describe(count))
  end
  -- all_gather's backward sums over the ranks, which undoes the reducer's averaging.
  local row = ops.cat({ counts, sums }, 2)
  local totals = calls.run(row, "all_gather", group, nil, "global_mean"):sum(1)
  local mean = totals:narrow(1, 2, #totals - 1) / totals[1]:detach()
  if type(sum) == "number" then
    return mean:item()
  end
  return mean:reshape(sum.shape):to(sum:is_floating_point() and sum.dtype or "float32")
end
