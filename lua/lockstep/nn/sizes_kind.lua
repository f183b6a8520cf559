local check = require("lockstep.check")

--- Returns the kind of a setting that is one number for all dimensions, or a list with one for each.
---@param length integer? of the list, or nil for any
---@param each lk.Kind
---@return lk.Kind
return function(length, each)
  local description = ("%s, or a list of %s"):format(each.description, length or "them")
  return check.kind(description, function(value)
    if not check.list.accepts(value) then
      return each.accepts(value)
    end
    local accepted = #value > 0 and #value == (length or #value)
    for _, entry in ipairs(value) do
      accepted = accepted and each.accepts(entry)
    end
    return accepted
  end)
end
