--- A rank's random state as named integers, which do not depend on how a release lays them out in memory.
local random = require("lockstep.random")

local generators = {}

---@class lk.SavedRandom
---@field seed integer of the tensors' generator, Philox 4x32-10
---@field position integer in blocks
---@field lua integer[] the four words of math.random's xoshiro256**; none if a script has replaced that function

---@return lk.SavedRandom
function generators.capture()
  local state, words = random.state(), {}
  for at = 1, #state, 8 do
    words[#words + 1] = ("=i8"):unpack(state, at)
  end
  return { seed = words[1], position = words[2], lua = { table.unpack(words, 3) } }
end

--- What random.set_state takes.
---@param saved lk.SavedRandom
---@return string
function generators.state_from(saved)
  local own = generators.capture().lua
  local lua = #saved.lua == #own and saved.lua or own
  return ("=i8"):rep(2 + #lua):pack(saved.seed, saved.position, table.unpack(lua))
end

--- For a rank that the checkpoint does not know. Seeded like rank 0, it shares that rank's streams. Otherwise it keeps
--- streams of its own, but moves on in them, so that a run which is resumed again and again does not repeat itself.
---@param first lk.SavedRandom rank 0's
---@return lk.SavedRandom
function generators.for_new_rank(first)
  local own = generators.capture()
  if own.seed == first.seed then
    return first
  end
  for i, word in ipairs(own.lua) do
    own.lua[i] = word + (first.lua[i] or 0)
  end
  own.position = first.position
  return own
end

return generators
