-- Lets a case call any module, with weights cut from one tensor so that their gradients are checked too. PYTHON in
-- tests/ops/cases/modules.lua is the twin.
local lk = require("lockstep")
local registry = require("lockstep.nn.registry")

--- Gives the module's parameters consecutive parts of `flat`, in their order, and its floating-point buffers fixed
--- values. Returns the bytes of the names in its state, so that those are compared with PyTorch's too.
return function(module, flat)
  local names, first = {}, 1
  for name in lk.pairs(module:to(flat.dtype, flat.device):state_dict()) do
    names[#names + 1] = name
  end
  for _, entry in ipairs(registry.entries(module)) do
    local value = entry.value
    if entry.kind == "parameter" then
      entry.holder[entry.key] = flat:narrow(1, first, value:numel()):reshape(value.shape)
      first = first + value:numel()
    elseif entry.kind == "buffer" and value:is_floating_point() then
      value:copy_((lk.arange(0, value:numel()):double():cos() / 4 + 0.5):view(value.shape))
    end
  end
  return lk.tensor({ table.concat(names, " "):byte(1, -1) }, { dtype = "int64", device = flat.device })
end
