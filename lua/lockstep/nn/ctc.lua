--- The loss of connectionist temporal classification, by the forward recursion of Graves et al. (2006). It is made of
--- ops, about ten for each frame.
---
--- A sequence's states are its labels with a blank before, between and after them. A path stays in its state, moves to
--- the next, or skips a blank between two labels that differ.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")

--- This stands for the logarithm of 0. With -math.huge, a state that no path reaches would have a gradient of NaN.
local NEVER = -1e100

local LENGTHS = check.kind("a tensor, a list or an integer", function(value)
  return core.is_tensor(value) or check.list.accepts(value) or check.integer.accepts(value)
end)

local SETTINGS = {
  { "targets", check.tensor, required = true },
  { "input_lengths", LENGTHS, required = true },
  { "target_lengths", LENGTHS, required = true },
  { "blank", check.count, default = 0 },
  { "reduction", check.one_of("mean", "sum", "none"), default = "mean" },
  { "zero_infinity", check.boolean, default = false },
}

---@param name string
---@param given any
---@param count integer
---@param most integer
---@return integer[]
local function read_lengths(name, given, count, most)
  local lengths = core.is_tensor(given) and given:flatten():tolist() or type(given) == "table" and given or { given }
  if #lengths ~= count then
    errors.raise("ctc_loss", "%s has %d entries, but there are %d sequences", name, #lengths, count)
  end
  local kind = check.range(("an integer from 0 to %d"):format(most), 0, most, true)
  for i = 1, count do
    check.argument("ctc_loss", "each of " .. name, lengths[i], kind)
  end
  return lengths
end

--- The class of each state of each sequence, padded with blanks.
---@param targets lk.Tensor a row for each sequence, or all of them end to end
---@param lengths integer[]
---@param blank integer
---@param classes integer
---@return integer[][]
local function states_of(targets, lengths, blank, classes)
  local labels, rows, first, longest = targets:flatten():tolist(), {}, 0, 0
  local kind = check.kind(("a class from 0 to %d that is not the blank"):format(classes - 1), function(label)
    return check.count.accepts(label) and label < classes and label ~= blank
  end)
  for _, length in ipairs(lengths) do
    longest = math.max(longest, length)
  end
  for i, length in ipairs(lengths) do
    rows[i] = { blank }
    for place = 1, longest do
      local label = place > length and blank or check.argument("ctc_loss", "a label", labels[first + place], kind)
      rows[i][2 * place], rows[i][2 * place + 1] = label, blank
    end
    first = first + (targets:dim() == 2 and targets:size(2) or length)
  end
  if first ~= #labels and targets:dim() == 1 and #lengths > 1 then
    errors.raise("ctc_loss", "target_lengths add up to %d, but targets has %d labels", first, #labels)
  end
  return rows
end

--- Moves each row's entries toward the end, and fills the start.
---@param rows lk.Tensor
---@param places integer
---@param value number
---@return lk.Tensor
local function shifted(rows, places, value)
  return ops.pad(rows, { places, 0 }, "constant", value):narrow(2, 1, rows:size(2))
end

--- The log-probability of being in each state after a sequence's last frame.
---@param log_probs lk.Tensor
---@param states lk.Tensor
---@param is_active lk.Tensor [frames, sequences, 1]
---@return lk.Tensor
local function final_states(log_probs, states, is_active)
  local emitted = log_probs:gather(3, states:expand({ #log_probs, -1, -1 })):to("float64"):clamp_min(NEVER)
  local may_skip = states:ne(shifted(states, 2, -1))
  local alpha = ops.full(states.shape, NEVER, { dtype = "float64", device = states.device })
  alpha[{ {}, 1 }] = 0
  for frame, emission in ipairs(emitted:unbind(1)) do
    local skipped = ops.where(may_skip, shifted(alpha, 2, NEVER), NEVER)
    alpha = ops.where(is_active[frame], alpha:logaddexp(shifted(alpha, 1, NEVER)):logaddexp(skipped) + emission, alpha)
  end
  return alpha
end

---@param log_probs lk.Tensor [frames, sequences, classes]
---@param given table<string, any>
---@return lk.Tensor losses in float64
---@return lk.Tensor target_lengths
local function sequence_losses(log_probs, given)
  local frames, count, classes = table.unpack(log_probs.shape)
  local targets, integers = given.targets, { dtype = "int64", device = log_probs.device }
  if targets:dim() ~= 1 and (targets:dim() ~= 2 or #targets ~= count) then
    errors.raise("ctc_loss", "targets must be a vector or have %d rows, got shape [%s]", count,
      table.concat(targets.shape, ", "))
  elseif given.blank >= classes then
    errors.raise("ctc_loss", "blank is %d, but there are %d classes, which count from 0", given.blank, classes)
  end
  local input_lengths = core.tensor(read_lengths("input_lengths", given.input_lengths, count, frames), integers)
  local lengths = read_lengths("target_lengths", given.target_lengths, count, targets:size(-1))
  local states = core.tensor(states_of(targets, lengths, given.blank, classes), integers)
  local is_active = ops.arange(frames, integers):unsqueeze(2):lt(input_lengths):unsqueeze(3)
  local alpha = final_states(log_probs, count > 0 and states or states:view({ 0, 1 }), is_active)

  local target_lengths = core.tensor(lengths, integers)
  local last = 2 * target_lengths:unsqueeze(2)
  local losses = -alpha:gather(2, last):logaddexp(shifted(alpha, 1, NEVER):gather(2, last)):squeeze(2)
  local is_impossible = losses:gt(-NEVER / 2)
  if log_probs.requires_grad then
    -- PyTorch's gradient has each probability added to it. log_softmax's backward takes that away again.
    local mass = ops.where(is_active, log_probs, -math.huge):exp():sum({ 1, 3 })
    losses = losses + (mass - mass:detach())
  end
  return given.zero_infinity and losses:masked_fill(is_impossible, 0)
    or losses * ops.where(is_impossible, math.huge, 1), target_lengths
end

---@class lk.functional
local functions = {}

--- Minus the log-probability of each target, summed over its alignments with the frames of log_probs, which is
--- [frames, batch, classes]. Labels count from 0. "mean" first divides each loss by its target's length.
---@usage F.ctc_loss(log_probs, targets, input_lengths, target_lengths, { blank = 0, reduction = "mean",
---  zero_infinity = false })
---@param log_probs lk.Tensor
---@return lk.Tensor
function functions.ctc_loss(log_probs, ...)
  check.argument("ctc_loss", "log_probs", log_probs, check.tensor)
  local given, is_single = read_settings("ctc_loss", SETTINGS, ...), log_probs:dim() == 2
  if not log_probs:is_floating_point() or not is_single and log_probs:dim() ~= 3 then
    errors.raise("ctc_loss", "log_probs must be floating-point, of shape [frames, batch, classes] or "
      .. "[frames, classes]; got %s of shape [%s]", log_probs.dtype, table.concat(log_probs.shape, ", "))
  end
  local wide = log_probs.dtype == "float64" and log_probs or log_probs:to("float32")
  local losses, target_lengths = sequence_losses(is_single and wide:unsqueeze(2) or wide, given)
  losses = losses:to(core.is_autocast_enabled() and wide.dtype or log_probs.dtype)
  if given.reduction == "none" then
    return is_single and losses:squeeze(1) or losses
  end
  return given.reduction == "sum" and losses:sum() or (losses / target_lengths:clamp_min(1)):mean()
end

return errors.export(functions)
