--- Makes the ranks of several hosts compare the script, and the modules that it requires from its own folder.
local core = require("lockstep.core")

--- Tells whether a module is part of the script. Installed libraries are not, since hosts may have different versions.
---@param name string
---@param path string
---@param folder string
---@return boolean
local function is_scripts_own(name, path, folder)
  local stem = name:gsub("%.", "/")
  local place = path:gsub("%.lua$", ""):gsub("/init$", "")
  return place == folder .. "/" .. stem or place == "./" .. stem
end

---@param script string its path
return function(script)
  if core.is_launched() and not core.spans_hosts() then
    return
  end
  core.note_script(script)
  local folder, search = script:match("^(.*)/") or ".", package.searchers[2]
  package.searchers[2] = function(name)
    local loader, path = search(name)
    if type(loader) == "function" and is_scripts_own(name, path, folder) then
      core.note_module(name, path)
    end
    return loader, path
  end
end
