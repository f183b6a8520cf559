-- The one case list. After changing it, regenerate the fixtures as tests/fixtures/README.md says.
local families = {}

for i, name in ipairs({
  "elementwise", "promotion", "reduction", "shape", "indexing", "layers", "creation", "mutation", "large",
  "normalisation", "recurrent",
}) do
  families[i] = { name = name, cases = require("ops.cases." .. name) }
end

return families
