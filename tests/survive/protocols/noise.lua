-- Random bytes, and damage to good ones. It draws on math.random.
local noise = {}

local NUMBERS = { 0, 1, 2, 5, 6, 255, 4096, 4097, 8 << 20, (8 << 20) + 1, 1 << 31, (1 << 32) - 1 }

function noise.pick(list)
  return list[math.random(#list)]
end

function noise.bytes(most)
  return ("."):rep(math.random(0, most)):gsub(".", function()
    return string.char(math.random(0, 255))
  end) .. ""
end

--- Cuts it short, adds to it, or overwrites a byte or a number in it.
function noise.damage(bytes)
  local at = math.random(0, #bytes)
  local middle = noise.pick({ noise.bytes(1), noise.bytes(9), ("<I4"):pack(noise.pick(NUMBERS)) })
  return bytes:sub(1, at) .. middle .. noise.pick({ "", bytes:sub(at + 1), bytes:sub(at + #middle + 1) })
end

return noise
