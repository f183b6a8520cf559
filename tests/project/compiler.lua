-- Builds C against lockstep.h as a user would.
local assert = require("luassert")
local process = require("support.process")

local compiler = {}

compiler.prefix = require("lockstep.installation").prefix

--- pkg-config escapes any spaces, for `eval` to read.
function compiler.attempt(command, source, output, prefix)
  local line = [[eval "$0"' -Wall -Wextra -Werror "$1" -o "$2" '"$(pkg-config --cflags --libs lockstep) -lm"]]
  return process.run({ "sh", "-c", line, command .. " -Wno-missing-field-initializers", source, output },
    { env = { PKG_CONFIG_PATH = (prefix or compiler.prefix) .. "/lib/pkgconfig" } })
end

--- Returns the path of what it has built.
function compiler.build(command, source, output, prefix)
  local built = compiler.attempt(command, source, output, prefix)
  assert.same({ 0, "" }, { built.status, built.output })
  return output
end

return compiler
