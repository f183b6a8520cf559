-- The ops that scripts can call, by name, with their signatures taken apart.
local lk = require("lockstep")

local declared = {}

for _, op in ipairs(require("lockstep.core").ops) do
  if op.help then
    local parameters, by_name_only = {}, false
    for text in op.signature:match("^(.-)%s*%->"):gmatch("[^,]+") do
      local kind, optional, name = text:match("(%l+)(%??) ([%w_]+)")
      if kind then
        local required = optional == "" and not text:find("=")
        parameters[#parameters + 1] = { type = kind, name = name, required = required, by_name_only = by_name_only }
        parameters[name] = parameters[#parameters]
      else
        by_name_only = true
      end
    end
    local home = op.functional and lk.nn.functional or op.name:find("_$") and lk.empty({}) or lk
    declared[op.name] = { parameters = parameters, functional = op.functional, call = home[op.name] }
  end
end

return declared
