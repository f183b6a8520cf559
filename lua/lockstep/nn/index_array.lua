--- This is the __index of a module that is an array of layers. A negative position counts from the end.
---@param module lk.Module
---@param key any
---@return any
return function(module, key)
  if type(key) == "number" and key < 0 then
    return rawget(module, #module + 1 + key)
  end
  return getmetatable(module)[key]
end
