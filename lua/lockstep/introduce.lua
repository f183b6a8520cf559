local core = require("lockstep.core")

--- Gives a script its `arg`, and lets it require what is beside it.
---@param path string?
---@param arguments string[]
return function(path, arguments)
  rawset(_G, "arg", table.move(arguments, 1, #arguments, 1, { [-1] = core.program_path(), [0] = path }))
  local folder = path and path:match("^(.*)/")
  if folder and not folder:find("[;?]") then
    package.path = ("%s;%s/?.lua;%s/?/init.lua"):format(package.path, folder, folder)
  end
end
