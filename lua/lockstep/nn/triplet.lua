--- Defines the triplet loss with a distance of the script's own.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")

local NAME = "triplet_margin_with_distance_loss"

local OPTIONS = {
  distance_function = check.callable,
  margin = check.positive,
  swap = check.boolean,
  reduction = check.one_of("mean", "sum", "none"),
}

---@class lk.functional
local F = {}

--- triplet_margin_loss, with distance_function(a, b) in place of pairwise_distance.
---@usage F.triplet_margin_with_distance_loss(anchor, positive, negative, { distance_function, margin = 1, swap,
---  reduction = "mean" })
---@param anchor lk.Tensor
---@param positive lk.Tensor
---@param negative lk.Tensor
---@param options? { distance_function?: function, margin?: number, swap?: boolean, reduction?: string }
---@return lk.Tensor
function F.triplet_margin_with_distance_loss(anchor, positive, negative, options)
  local given = check.options(NAME, options, OPTIONS)
  local dims = check.argument(NAME, "anchor", anchor, check.tensor):dim()
  if check.argument(NAME, "positive", positive, check.tensor):dim() ~= dims
    or check.argument(NAME, "negative", negative, check.tensor):dim() ~= dims then
    errors.raise(NAME, "the three tensors must have equally many dimensions, got %d, %d and %d", dims, positive:dim(),
      negative:dim())
  end
  local function distance(a, b)
    return check.argument(NAME, "a distance", (given.distance_function or ops.pairwise_distance)(a, b), check.tensor)
  end
  local near, far = distance(anchor, positive), distance(anchor, negative)
  far = given.swap and ops.minimum(far, distance(positive, negative)) or far
  local losses = ((given.margin or 1) + near - far):clamp_min(0)
  return given.reduction == "none" and losses or ops[given.reduction or "mean"](losses)
end

return errors.export(F)
