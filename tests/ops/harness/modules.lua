-- Lets a case call a module, with weights cut from one tensor so that their gradients are checked too.
-- `with_weights` in scripts/fixtures/reference.py is the twin.
local lk = require("lockstep")

--- Builds lk.nn[name](...) like `flat`, and gives its parameters, in order of name, consecutive parts of `flat`.
return function(flat, name, ...)
  local module, parameters, first = lk.nn[name](...):to(flat.dtype, flat.device), {}, 1
  for key, parameter in module:named_parameters() do
    parameters[key] = parameter
  end
  for key, parameter in lk.pairs(parameters) do
    module[key] = flat:narrow(1, first, parameter:numel()):reshape(parameter.shape)
    first = first + parameter:numel()
  end
  return module
end
