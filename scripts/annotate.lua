-- Writes the editor annotations of the ops, from their declarations. The build runs it: lockstep annotate.lua FILE
local aliases = require("lockstep.aliases")
local core = require("lockstep.core")
local ordered_pairs = require("lockstep.pairs")
local parse_signature = require("lockstep.signature")
local methods = require("lockstep.tensor")

local TYPES = {
  tensor = "lk.Tensor",
  operand = "lk.Tensor|number|boolean",
  tensors = "lk.Tensor[]",
  scalar = "number|boolean",
  number = "number",
  integer = "integer",
  index = "integer",
  dims = "integer|integer[]",
  shape = "integer|integer[]",
  sizes = "integer|integer[]",
  padding = "integer|integer[]|string",
  cuts = "integer|integer[]",
  extents = "integer|table<integer, integer>",
  generator = "lk.Generator",
  bool = "boolean",
  string = "string",
  dtype = "string",
  device = "string",
}

--- The positional parameters, the type of the table of options, and the results.
---@param signature string
---@return lk.OpParameter[], string, string[]
local function parse(signature)
  local parameters, outputs = parse_signature(signature)
  local positional, options, results = {}, {}, {}
  for _, parameter in ipairs(parameters) do
    parameter.type = TYPES[parameter.type] .. (parameter.takes_tensor_too and "|lk.Tensor" or "")
    options[#options + 1] = parameter.optional and ("%s?: %s"):format(parameter.name, parameter.type) or nil
    positional[#positional + 1] = not parameter.by_name_only and parameter or nil
  end
  for result in outputs:gmatch("[^, ]+") do
    results[#results + 1] = result:gsub("%a+", TYPES)
  end
  return positional, #options > 0 and "{ " .. table.concat(options, ", ") .. " }" or "", results
end

---@param op lk.Op
---@param owner string "Class." or, for a method, "Class:"
---@param name string the op's own, or an alias
---@return string
local function declaration(op, owner, name)
  local positional, options, results = parse(op.signature)
  local lines, names = { "--- " .. op.help .. (op.name:find("_$") and " In place." or "") }, {}
  for i = owner:find(":$") and 2 or 1, #positional do
    local parameter = positional[i]
    names[#names + 1] = parameter.name
    lines[#lines + 1] = parameter.optional and ("---@param %s? %s|%s"):format(parameter.name, parameter.type, options)
      or ("---@param %s %s"):format(parameter.name, parameter.type)
  end
  if options ~= "" then
    names[#names + 1], lines[#lines + 1] = "options", "---@param options? " .. options
  end
  for _, result in ipairs(results) do
    lines[#lines + 1] = "---@return " .. result
  end
  lines[#lines + 1] = ("function %s%s(%s) end\n"):format(owner, name, table.concat(names, ", "))
  return table.concat(lines, "\n")
end

local parts = { [[
---@meta

---@class lk.TensorOps
local TensorOps = {}
---@class lk.FunctionalOps
local FunctionalOps = {}
---@class lk.Ops: lk.TensorOps, lk.FunctionalOps
---@class lk.TensorMethods
local TensorMethods = {}
]] }

--- Each op's names, its own first.
---@type table<string, string[]>
local names_of = {}
for _, op in ipairs(core.ops) do
  names_of[op.name] = { op.name }
end
for alias, name in ordered_pairs(aliases) do
  table.insert(names_of[name] or {}, alias)
  table.insert(names_of[name .. "_"] or {}, alias .. "_")
end

for _, op in ipairs(core.ops) do
  for _, name in ipairs(names_of[op.name]) do
    parts[#parts + 1] = declaration(op, op.functional and "FunctionalOps." or "TensorOps.", name)
    if methods[name] == (op.strict_call or op.call) then
      parts[#parts + 1] = declaration(op, "TensorMethods:", name)
    end
  end
end

local file <close> = assert(io.open(arg[1], "w"))
assert(file:write(table.concat(parts, "\n")))
