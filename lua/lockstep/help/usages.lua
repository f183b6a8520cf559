--- Finds the `@usage` lines in the library's comments.
---
--- A usage line gives a public name and its arguments as a script writes them. It stands in the comment above the
--- declaration, and continues on indented lines until its brackets close. It is needed only where Lua cannot tell the
--- arguments: for defaults, for `...`, and for a function that is written in C or made by another function.
require("lockstep.help.namespaces") -- This loads every module that declares a public name.

---@type table<string, lk.Help>
local usages = {}

---@param comment string consecutive comment lines, without their dashes
local function read_comment(comment)
  local text, name, usage = comment:match("^(.-)\n@usage ([%w_.:]+)(%b())")
  if name then
    usages[name] = { usage = usage:gsub("\n +", " "), text = text:gsub("\n ", "\n"):sub(2) }
  end
end

---@param module string
local function read_module(module)
  local path = package.searchpath(module, package.path)
  local file <close> = path and io.open(path)
  local source, comment = file and file:read("a") or "", ""
  for line in (source:find("@usage", 1, true) and source or ""):gmatch("([^\n]*)\n") do
    local text = line:match("^ *%-%-%-(.*)")
    if not text then
      read_comment(comment)
    end
    comment = text and comment .. "\n" .. text or ""
  end
end

read_module("lockstep.help.tensor_methods")
for module in next, package.loaded do
  if (module .. "."):find("^lockstep%.") then
    read_module(module)
  end
end

return usages
