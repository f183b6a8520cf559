-- Lets CTest share out a run's files, while busted alone reads the options that choose them.
-- With `--helper support.one_file` it prints those files and loads none; with `-Xhelper FILE` too, it loads only that.
local loader = require("busted.modules.files.lua")

local is_lua, wanted = loader.match, table.concat(arg, ",") -- busted splits the option at commas

function loader.match(busted, file)
  if wanted == "" and is_lua(busted, file) then
    print("file " .. file)
  end
  return file == wanted
end
