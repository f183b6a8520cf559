-- The one case list: every other file here is a family, except random.lua, whose cases have no fixed answer.
-- After changing one, regenerate the fixtures as tests/fixtures/README.md says.
local families = {}

local listing <close> = assert(io.popen("LC_ALL=C ls tests/ops/cases"))
for name in listing:read("a"):gmatch("([%w_]+)%.lua") do
  if name ~= "init" and name ~= "random" then
    families[#families + 1] = { name = name, cases = require("ops.cases." .. name) }
  end
end

return families
