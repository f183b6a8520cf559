--- A script with neither a wrapper nor an optimizer shows that it trains only by writing its parameters between the
--- batches of a shared Loader. Those parameters are then compared at each save, and at exit.
local core = require("lockstep.core")
local monitors = require("lockstep.nn.ddp.monitors")
local registry = require("lockstep.nn.registry")
local steps = require("lockstep.nn.ddp.steps")

--- This holds each parameter's version when it was last examined.
---@type table<lk.Tensor, integer>
local versions = setmetatable({}, { __mode = "k" })

--- A Loader calls this now and then, as it yields a batch.
---@param loader lk.LoaderIdentity
return function(loader)
  if monitors.revision > 0 or steps.has_any_optimizer() then
    return
  end
  local place = 0
  for _, parameter in ipairs(registry.all_parameters()) do
    if not (core.is_freed(parameter) or monitors.places[parameter] or monitors.per_rank[parameter]) then
      local version = core.version(parameter)
      if parameter.requires_grad and version ~= (versions[parameter] or version) then
        place = place + 1
        local name = registry.name_of(parameter) or ("of shape [%s]"):format(table.concat(parameter.shape, ", "))
        monitors.of_unwrapped(loader.group, parameter.device):adopt(parameter, name, place, 0)
      end
      versions[parameter] = version
    end
  end
end
