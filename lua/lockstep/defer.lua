local Deferred = {
  __close = function(self)
    self.action()
  end,
}

--- `local _ <close> = defer(action)` calls the action when the block ends, however it ends.
---@param action fun()
---@return table
return function(action)
  return setmetatable({ action = action }, Deferred)
end
