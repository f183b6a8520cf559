--- Finds the values that another process can get by name: modules, C functions in them, and Lockstep's own members.
local ordered_pairs = require("lockstep.pairs")

--- This depth reaches lockstep.nn.functional.relu.
local LIBRARY_DEPTH = 3

---@param value any
---@return boolean
local function has_identity(value)
  return type(value) == "table" or type(value) == "function"
end

--- Returns a name for each value: a module and then a list of fields. The search is breadth first, so names are
--- shortest.
---@return table<any, string[]> names by value
return function()
  local names, found = {}, {}
  local function note(value, name)
    if has_identity(value) and not names[value] then
      names[value], found[#found + 1] = name, value
    end
  end
  for module, value in ordered_pairs(package.loaded) do
    note(value ~= _G and value, { module })
  end
  note(_G, { "_G" }) -- These come last, since the ranks lack the globals that a script has added.
  for _, owner in ipairs(found) do
    local name = names[owner]
    local is_library = name[1] == "lockstep" or tostring(name[1]):find("^lockstep%.") ~= nil
    for key, value in next, type(owner) == "table" and #name <= LIBRARY_DEPTH and owner or {} do
      local is_builtin = type(value) == "function" and debug.getinfo(value, "S").what == "C"
      if type(key) == "string" and (is_library or is_builtin) then
        note(value, table.move({ key }, 1, 1, #name + 1, { table.unpack(name) }))
      end
    end
  end
  return names
end
