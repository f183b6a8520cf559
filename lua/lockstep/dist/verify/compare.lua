--- Compares the gradients of dist.verify's two runs, and guesses why they differ.
local ops = require("lockstep.ops")

---@class lk.Evidence
---@field model lk.Module
---@field distributed lk.Trial
---@field single lk.Trial
---@field same { value: boolean, grad: boolean }[] across the ranks
---@field ranks integer
---@field is_uneven boolean the ranks hold different numbers of rows
---@field rtol? number

---@class lk.Finding
---@field name string
---@field ok boolean
---@field difference number the largest, relative to the one process's largest gradient
---@field cause? string
---@field advice? string

local TOLERANCES = { float64 = 1e-7, float32 = 1e-3, float16 = 2e-2, bfloat16 = 1e-1 }

--- A gradient that should be zero, such as a bias's before a normalisation, is all rounding error. So none counts as
--- smaller than this share of the model's largest.
local NOISE_FLOOR = 1e-2

local ADVICE = {
  ["the parameter differs between ranks"] = "The replicas had drifted before this step; `lockstep run "
    .. "--check-replicas 1` finds when.",
  ["never reduced"] = "Each rank kept its own gradient. The last backward must go through an nn.DDP wrapper that holds "
    .. "the parameter, outside no_sync.",
  ["off by the world size: too small"] = "DDP averages, so the loss must be a mean over items and not a sum. A gather "
    .. "whose backward does not sum over the ranks, as dist.all_gather's does, has the same effect.",
  ["off by the world size: too large"] = "DDP averages and dist.all_gather's backward sums, so the loss needs no "
    .. "factor of the world size.",
  ["not finite"] = "The step gives a NaN or an infinity; DDP's check_finite = true names the rank.",
  ["random numbers"] = "The step draws random numbers, which the two runs cannot share. Turn dropout off to verify it.",
  ["batch statistics"] = "BatchNorm normalises each rank's rows apart. Use nn.SyncBatchNorm.",
  ["uneven batches"] = "The ranks hold different numbers of rows, but DDP weighs them equally. Use "
    .. "dist.global_mean(sum, count) as the loss. If it already is, cross-rank terms may be lost.",
  ["cross-rank terms lost"] = "In one process the loss relates rows that are on different ranks here. Bring them "
    .. "together with dist.all_gather, and do not detach its input or its result.",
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
---@param place integer
---@param difference number
---@param matches fun(factor: number): boolean whether the distributed gradient is that multiple of the other
---@return string
local function likely_cause(evidence, place, difference, matches)
  if not evidence.same[place].value then
    return "the parameter differs between ranks"
  elseif not evidence.same[place].grad then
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
  end
  return evidence.is_uneven and "uneven batches" or "cross-rank terms lost"
end

---@param evidence lk.Evidence
---@return lk.Finding[] findings for the parameters that are trainable or have a gradient
return function(evidence)
  local floor, findings, place = 1e-30, {}, 0
  for _, grad in next, evidence.single.grads do
    local size = largest(grad)
    floor = size < math.huge and math.max(floor, NOISE_FLOOR * size) or floor
  end
  for name, parameter in evidence.model:named_parameters() do
    place = place + 1
    local actual, expected = evidence.distributed.grads[place], evidence.single.grads[place]
    if parameter.requires_grad or actual or expected then
      local zero, tolerance = ops.zeros({}, { dtype = "float64" }), evidence.rtol or TOLERANCES[parameter.dtype]
      local function difference_at(factor)
        return largest((actual or zero) / factor - (expected or zero)) / math.max(largest(expected), floor)
      end
      local difference, same = difference_at(1), evidence.same[place]
      local ok = difference <= tolerance and same.grad and same.value
      local finding = { name = name, difference = difference, ok = ok }
      if not finding.ok then
        finding.cause = likely_cause(evidence, place, difference, function(factor)
          return difference_at(factor) <= tolerance
        end)
        finding.advice = ADVICE[finding.cause]
      end
      findings[#findings + 1] = finding
    end
  end
  return findings
end
