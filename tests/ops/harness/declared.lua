-- The ops that scripts can call, by name, with their signatures taken apart.
local lk = require("lockstep")
local parse_signature = require("lockstep.signature")

local declared = {}

for _, op in ipairs(require("lockstep.core").ops) do
  if op.help then
    local parameters = parse_signature(op.signature)
    for _, parameter in ipairs(parameters) do
      parameters[parameter.name], parameter.required = parameter, not parameter.optional
    end
    local home = op.functional and lk.nn.functional or op.name:find("_$") and lk.empty({}) or lk
    declared[op.name] = { parameters = parameters, functional = op.functional, call = home[op.name] }
  end
end

return declared
