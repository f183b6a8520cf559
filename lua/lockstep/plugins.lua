--- Gives the ops of a plug-in the places that built-in ones have: in lk, among the tensor methods, and in :help.
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")

--- A method of one of these names would hide the property. Any other member is in the table of methods.
local PROPERTIES = {}
for name in ("shape grad dtype device requires_grad is_leaf grad_fn ndim data"):gmatch("%S+") do
  PROPERTIES[name] = true
end

---@param lk table
---@param op table
local function install(lk, op)
  core.ops[#core.ops + 1], ops[op.name] = op, op.call
  if not op.name:find("_$") then
    lk[op.name] = op.call
  end
  if op.signature:find("^tensor ") or op.signature:find("^operand ") then
    core.tensor_methods[op.name] = op.strict_call or op.call
  end
end

---@param lk table
---@param path string
---@return table<string, function> defined
return function(lk, path)
  local listed, defined = core.load_plugin(path), {}
  for _, op in ipairs(listed) do
    local name = op.name
    if not ops[name] and (lk[name] ~= nil or core.tensor_methods[name] or PROPERTIES[name]) then
      errors.raise("load_plugin", "%s defines the op %s, but lk or a tensor already has that name; rename the op",
        path, name)
    end
  end
  for _, op in ipairs(listed) do
    if not ops[op.name] then
      install(lk, op)
    end
    defined[op.name] = ops[op.name]
  end
  return defined
end
