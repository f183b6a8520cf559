--- Takes apart an op's declared signature, whose form core/ops/op.h gives.

---@class lk.OpParameter
---@field type string
---@field takes_tensor_too boolean
---@field name string
---@field optional boolean
---@field default? string as it is written in Lua
---@field by_name_only boolean

---@param signature string
---@return lk.OpParameter[] parameters
---@return string results
return function(signature)
  local inputs, results = signature:match("^(.-) *%-> *(.*)$")
  local parameters, by_name_only = {}, false
  for item in inputs:gmatch("[^,]+") do
    local plain, alternatives = item:gsub("|tensor", "")
    local kind, mark, name = plain:match("(%l+)(%??) ([%w_]+)")
    local default = item:match("= (.*)")
    by_name_only = by_name_only or not kind
    parameters[#parameters + 1] = kind and {
      type = kind,
      takes_tensor_too = alternatives > 0,
      name = name,
      optional = mark == "?" or default ~= nil,
      default = default and (kind == "string" and '"' .. default .. '"' or default),
      by_name_only = by_name_only,
    }
  end
  return parameters, results
end
