--- Makes the class of a layer without parameters, which keeps its settings as fields, and tensors as buffers.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local read_settings = require("lockstep.settings")

---@param name string
---@param settings lk.Setting[]
---@param forward fun(self: lk.Module, ...: lk.Tensor): lk.Tensor, lk.Tensor?
---@return lk.Module
return function(name, settings, forward)
  local Layer = Module:extend(name)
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
