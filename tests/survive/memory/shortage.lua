-- shortage(POOL, SPELL) returns a function that makes memory run out at a position, and one that ends that and says how
-- often it was felt. POOL is "heap", "lua" or "limit". SPELL is "brief" or "lasting".
local lk = require("lockstep")
local usage = require("survive.usage")

local function limit_tensors(position)
  lk.set_memory_limit(usage.tensor_bytes() + 64 * (position - 1))
end

local function lift_limit()
  lk.set_memory_limit()
  return 0
end

return function(pool, spell)
  if pool == "limit" then
    return limit_tensors, lift_limit
  end
  local scarcity = require("support.native").load("scarcity")
  return function(position)
    -- Lua and the tensor allocator collect garbage and ask once more, so it takes two refusals to fail one request.
    scarcity.begin(pool, position, spell == "brief" and 2 or math.maxinteger)
  end, scarcity.finish
end
