--- Makes the class of a layer without parameters, which keeps its settings as fields, and tensors as buffers.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local core = require("lockstep.core")
local read_settings = require("lockstep.settings")

--- Working in place would only save memory, so these layers never do. The result differs from PyTorch's only if the
--- input goes on to be used in the graph, and marking it makes that an error.
---@param name string
---@param forward fun(self: lk.Module, x: lk.Tensor): lk.Tensor
---@return fun(self: lk.Module, x: lk.Tensor): lk.Tensor
local function guarding_input(name, forward)
  return function(self, x)
    local y = forward(self, x)
    if self.inplace and not rawequal(y, x) and y.requires_grad and not x.is_leaf then
      core.mark_replaced(x, name)
    end
    return y
  end
end

---@param name string
---@param settings lk.Setting[]
---@param forward fun(self: lk.Module, ...: lk.Tensor): lk.Tensor, lk.Tensor?
---@return lk.Module
return function(name, settings, forward)
  local Layer = Module:extend(name)
  local guarded = guarding_input(name, forward)
  Layer.forward = forward

  function Layer:init(...)
    local values = read_settings(name, settings, ...)
    for _, setting in ipairs(settings) do
      if setting[2] == check.tensor then
        self:register_buffer(setting[1], values[setting[1]])
      else
        self[setting[1]] = values[setting[1]]
      end
    end
    if values.inplace and self.forward == forward then -- only then, since the extra call slows a deep model
      rawset(self, "forward", guarded)
    end
  end

  function Layer:extra_repr()
    local shown = {}
    for _, setting in ipairs(settings) do
      local value = self[setting[1]]
      if value ~= nil and setting[2] ~= check.tensor then
        shown[#shown + 1] = ("%s = %s"):format(setting[1], value)
      end
    end
    return table.concat(shown, ", ")
  end

  return Layer
end
