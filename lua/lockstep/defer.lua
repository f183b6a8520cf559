local Deferred = {
  __close = function(self)
    self.action()
  end,
}

--- `local _ <close> = defer(action)` calls the action when the block ends, however it ends. Making a guard can run out
--- of memory, so pass the change that the action undoes: it is made afterwards, and undone at once if it fails midway.
---@param action fun()
---@param change? fun()
---@return table
return function(action, change)
  local guard = setmetatable({ action = action }, Deferred)
  if change then
    local worked, problem = pcall(change)
    if not worked then
      action()
      error(problem, 0)
    end
  end
  return guard
end
