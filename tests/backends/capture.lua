-- What the specs of lk.capture share.
local lk = require("lockstep")
local nn = lk.nn

local capture = {}

--- Like lk.capture, with a second result that says how often the function's Lua has run. The count is in the registry,
--- which lk.capture does not watch.
function capture.counted(fn)
  local registry, key = debug.getregistry, {}
  registry()[key] = 0
  local captured = lk.capture(function(...)
    registry()[key] = registry()[key] + 1
    return fn(...)
  end)
  return captured, function()
    return registry()[key]
  end
end

function capture.model(device)
  lk.manual_seed(1)
  return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)):to(device)
end

--- Each rank gets other rows.
function capture.batch(step, device, rows)
  rows = rows or 4
  local angles = lk.arange(0, rows * 3):reshape({ rows, 3 }):float() * 0.7 + step + 10 * lk.dist.rank()
  return angles:sin():to(device), (lk.arange(0, rows) + step):remainder(2):to(device)
end

local function plain(value)
  if lk.is_tensor(value) then
    return value:tolist()
  elseif type(value) ~= "table" then
    return value
  end
  local copy = {}
  for key, entry in pairs(value) do
    copy[key] = plain(entry)
  end
  return copy
end

--- Runs `scenario(wrap)` as it is, and then with `wrap` being lk.capture. What it returns must have the same bits.
--- Returns how often the Lua of each wrapped function ran, the second time.
function capture.compare(scenario)
  local expected, counters = plain(scenario(function(fn)
    return fn
  end)), {}
  local actual = plain(scenario(function(fn)
    local captured, runs = capture.counted(fn)
    counters[#counters + 1] = runs
    return captured
  end))
  require("luassert").same(expected, actual)
  for i, runs in ipairs(counters) do
    counters[i] = runs()
  end
  return table.unpack(counters)
end

return capture
