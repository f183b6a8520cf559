--- Compares dist.verify's two runs, and guesses why they differ.
local ops = require("lockstep.ops")

local compare = {}

---@class lk.Evidence
---@field model lk.Module
---@field subjects lk.Subjects
---@field distributed lk.Trial
---@field single lk.Trial
---@field same table<string, lk.Sameness> by name
---@field ranks integer
---@field is_uneven boolean the ranks hold different numbers of items
---@field padding_counts boolean the ranks' lengths differ, and the loss ignores no padding that was tried
---@field rtol? number

---@class lk.Finding
---@field name string
---@field ok boolean
---@field difference number the largest, relative to the one process's largest gradient
---@field step_difference? number the same for the weights, relative to their largest change
---@field is_step? boolean the gradients agree, and only the step differs
---@field cause? string
---@field advice? string

local TOLERANCES = { float64 = 1e-7, float32 = 1e-3, float16 = 2e-2, bfloat16 = 1e-1 }

--- This is the gap between neighbouring values of a dtype, relative to either.
local ROUNDING = { float64 = 2 ^ -52, float32 = 2 ^ -23, float16 = 2 ^ -10, bfloat16 = 2 ^ -7 }

--- A gradient that should be zero, such as a bias's before a normalisation, is all rounding error. So none counts as
--- smaller than this share of the model's largest.
local NOISE_FLOOR = 1e-2

local ADVICE = {
  ["the parameter differs between ranks"] = "The replicas had drifted before this step; `lockstep run "
    .. "--check-replicas 1` finds when.",
  ["never reduced"] = "Each rank kept its own gradient. The last backward must go through an nn.DDP wrapper that holds "
    .. "the parameter, outside no_sync. Wrap a loss's own parameters with the model, or give their group "
    .. "per_rank = true.",
  ["off by the world size: too small"] = "DDP averages, so the loss must be a mean over items and not a sum. A gather "
    .. "whose backward does not sum over the ranks, as dist.all_gather's does, has the same effect.",
  ["off by the world size: too large"] = "DDP averages and dist.all_gather's backward sums, so the loss needs no "
    .. "factor of the world size.",
  ["not finite"] = "The step gives a NaN or an infinity; DDP's check_finite = true names the rank.",
  ["random numbers"] = "The step draws random numbers, which the two runs cannot share. Turn dropout off to verify it.",
  ["batch statistics"] = "BatchNorm normalises each rank's rows apart. Use nn.SyncBatchNorm.",
  ["uneven batches"] = "The ranks hold different numbers of items, and DDP can weigh only a built-in mean. Use one, "
    .. "or dist.global_mean(sum, count), as the loss. If it already is, cross-rank terms may be lost.",
  ["padding counts"] = "The ranks' batches have different lengths, and the loss changes when a batch is padded "
    .. "further. Mask the padding, or give it ignore_index. If it already is, pad every rank's batch to one length.",
  ["the ranks step differently"] = "The gradients agree, so the ranks' optimizers differ in their settings, their "
    .. "state or their parameters.",
  ["one process steps differently"] = "The gradients agree, but the update depends on the ranks, or on whether an "
    .. "unused parameter's gradient is nil or zero.",
  ["cross-rank terms lost"] = "In one process the loss relates rows that are on different ranks here. Bring them "
    .. "together with dist.all_gather, and do not detach its input or its result. A mean that is written by "
    .. "hand, over counts that differ between ranks, has the same effect.",
}

---@param tensor lk.Tensor?
---@return number
local function largest(tensor)
  return tensor and tensor:numel() > 0 and tensor:abs():max():item() or 0
end

---@param model lk.Module
---@return boolean
local function normalises_locally(model)
  for _, module in ipairs(model:modules()) do
    if module.class_name:find("^BatchNorm") and (module.training or not module.running_mean) then
      return true
    end
  end
  return false
end

---@param evidence lk.Evidence
---@param same lk.Sameness
---@param difference number
---@param matches fun(factor: number): boolean whether the distributed gradient is that multiple of the other
---@return string
local function likely_cause(evidence, same, difference, matches)
  if not same.value then
    return "the parameter differs between ranks"
  elseif not same.grad then
    return "never reduced"
  elseif difference ~= difference or difference == math.huge then
    return "not finite"
  elseif matches(1 / evidence.ranks) then
    return "off by the world size: too small"
  elseif matches(evidence.ranks) then
    return "off by the world size: too large"
  elseif evidence.distributed.is_random then
    return "random numbers"
  elseif normalises_locally(evidence.model) then
    return "batch statistics"
  elseif evidence.padding_counts then
    return "padding counts"
  end
  return evidence.is_uneven and "uneven batches" or "cross-rank terms lost"
end

--- Returns a function that gives a gradient's difference from a multiple of the expected one, relative to the largest
--- expected gradient.
---@param actual lk.Trial
---@param expected lk.Trial
---@return fun(name: string, factor: number): number
local function measure(actual, expected)
  local floor, zero = 1e-30, ops.zeros({}, { dtype = "float64" })
  for _, grad in next, expected.grads do
    local size = largest(grad)
    floor = size < math.huge and math.max(floor, NOISE_FLOOR * size) or floor
  end
  return function(name, factor)
    local a, b = actual.grads[name], expected.grads[name]
    return largest((a or zero) / factor - (b or zero)) / math.max(largest(b), floor)
  end
end

--- Returns the difference between the two steps, relative to the one process's largest change. An optimizer such as
--- Adam turns a gradient that is all rounding error into a whole step, so only elements whose gradients agree closely
--- count.
---@param evidence lk.Evidence
---@param subject lk.Subject
---@param tolerance number
---@return number
local function step_difference(evidence, subject, tolerance)
  local name, before = subject.name, subject.parameter:detach():to("float64", "cpu")
  local actual, expected = evidence.distributed.weights[name], evidence.single.weights[name]
  local gaps = ((actual - expected):abs() - expected:abs() * ROUNDING[subject.parameter.dtype]):clamp_min(0)
  local grad, expected_grad = evidence.distributed.grads[name], evidence.single.grads[name]
  if grad and expected_grad then
    gaps = gaps:masked_fill((grad - expected_grad):abs():gt(expected_grad:abs() * tolerance / 10), 0)
  end
  return largest(gaps) / math.max(largest(expected - before), largest(actual - before), 1e-30)
end

---@param evidence lk.Evidence
---@param subject lk.Subject
---@return number
local function tolerance_of(evidence, subject)
  return evidence.rtol or TOLERANCES[subject.parameter.dtype]
end

---@param evidence lk.Evidence
---@param a lk.Trial
---@param b lk.Trial
---@return boolean
function compare.gradients_agree(evidence, a, b)
  local difference_of, agree = measure(b, a), true
  for _, subject in ipairs(evidence.subjects.parameters) do
    agree = agree and difference_of(subject.name, 1) <= tolerance_of(evidence, subject)
  end
  return agree
end

---@param evidence lk.Evidence
---@param subject lk.Subject
---@param difference_of fun(name: string, factor: number): number
---@return lk.Finding
local function judge(evidence, subject, difference_of)
  local name, tolerance = subject.name, tolerance_of(evidence, subject)
  local same, finding = evidence.same[name], { name = name, difference = difference_of(name, 1) }
  finding.step_difference = evidence.single.weights[name] and step_difference(evidence, subject, tolerance)
  if not (finding.difference <= tolerance and same.grad and same.value) then
    finding.cause = likely_cause(evidence, same, finding.difference, function(factor)
      return difference_of(name, factor) <= tolerance
    end)
  elseif not same.stepped then
    finding.cause, finding.is_step = "the ranks step differently", true
  elseif (finding.step_difference or 0) > tolerance then
    finding.cause, finding.is_step = "one process steps differently", true
  end
  finding.ok, finding.advice = not finding.cause, ADVICE[finding.cause]
  return finding
end

---@param evidence lk.Evidence
---@return lk.Finding[] findings for the parameters that have a gradient, or are listed and trainable
function compare.findings(evidence)
  local findings, difference_of = {}, measure(evidence.distributed, evidence.single)
  for _, subject in ipairs(evidence.subjects.parameters) do
    local has_gradient = evidence.distributed.grads[subject.name] or evidence.single.grads[subject.name]
    if has_gradient or subject.is_compared and subject.is_listed and subject.parameter.requires_grad then
      findings[#findings + 1] = judge(evidence, subject, difference_of)
    end
  end
  return findings
end

return compare
