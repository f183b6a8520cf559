--- Where the parts of Lockstep lie. The C module is the landmark, since any Lua interpreter may have loaded it.
local installation = {}

--- LuaRocks keeps what is no module in a folder for each version.
local ROCKS = "/lib/luarocks/rocks-5.4/lockstep"

local module = package.searchpath("lockstep.core", package.cpath) or ""

--- Above bin/, lib/ and share/.
installation.prefix = module:match("^(.*)/[^/]+/lua/5%.4/lockstep/core%.so$") or "."

---@param path string
---@return boolean
function installation.exists(path)
  local file <close> = io.open(path)
  return file ~= nil
end

--- The `lockstep` program.
---@return string
function installation.program()
  local is_running = package.loaded["lockstep.cli"]
  return is_running and require("lockstep.core").program_path() or installation.prefix .. "/bin/lockstep"
end

--- The folder with scripts/ and annotations/.
---@return string
function installation.share()
  local folder, rocks = installation.prefix .. "/share/lockstep", installation.prefix .. ROCKS
  if installation.exists(folder) or not installation.exists(rocks) then
    return folder
  end
  local versions = require("lockstep.core").list_folder(rocks)
  table.sort(versions)
  return ("%s/%s/share/lockstep"):format(rocks, versions[#versions])
end

return installation
