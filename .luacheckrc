std = "lua54"
max_line_length = 120
-- A method may have no use for `self`.
self = false

files["tests"] = { std = "+busted" }
-- Annotations declare functions that have no bodies.
files["lua/types"] = { unused = false }
files["lua/lockstep/help/tensor_methods.lua"] = { unused = false }
