-- Reads what the simulator writes in its counting mode, from inside the process that it counts.
local lk = require("lockstep")

---@class bench.CountRow
---@field launches integer
---@field bytes? integer missing where the simulator has no rule

---@class bench.Count
---@field launches integer kernels, library calls, memsets, copies and collectives
---@field bytes integer read and written outside products, convolutions, attention and collectives
---@field cudaMalloc integer calls
---@field cudaFree integer calls
---@field rows table<string, bench.CountRow> by the kernel's name
---@field unknown string[] kernels whose bytes should be in `bytes`, but for which the simulator has no rule

local EXEMPT = {}
for name in ("matmul fused_matmul convolution attention attention_backward collective"):gmatch("%S+") do
  EXEMPT[name] = true
end

local counts = {}

local position = 0

--- Counts what has been queued since the last call.
---@return bench.Count
function counts.take()
  lk.synchronize()
  local path = assert(os.getenv("LOCKSTEP_SIM_COUNT"), "LOCKSTEP_SIM_COUNT must name a file")
  local file <close> = assert(io.open(path, "a+"))
  local count = { launches = 0, bytes = 0, cudaMalloc = 0, cudaFree = 0, rows = {}, unknown = {} }
  file:seek("set", position)
  for name, digits in file:read("a"):gmatch("(%S+) (%S+)\n") do
    if name == "cudaMalloc" or name == "cudaFree" then
      count[name] = count[name] + 1
    else
      local row, bytes = count.rows[name] or { launches = 0 }, tonumber(digits)
      if bytes >= 0 then
        row.bytes, count.bytes = (row.bytes or 0) + bytes, count.bytes + bytes
      elseif row.launches == 0 and not EXEMPT[name] then
        table.insert(count.unknown, name)
      end
      row.launches, count.launches, count.rows[name] = row.launches + 1, count.launches + 1, row
    end
  end
  position = file:seek()
  for name in pairs(EXEMPT) do
    (count.rows[name] or {}).bytes = nil
  end
  return count
end

--- A Markdown table, with the most bytes first.
---@param count bench.Count
---@return string
function counts.table(count)
  local names, lines = {}, { "| Kernel | Launches | MB |", "|---|--:|--:|" }
  for name in pairs(count.rows) do
    names[#names + 1] = name
  end
  table.sort(names, function(a, b)
    local left, right = count.rows[a].bytes or -1, count.rows[b].bytes or -1
    return left > right or left == right and a < b
  end)
  local function add(name, row)
    lines[#lines + 1] = ("| %s | %d | %s |"):format(name, row.launches,
      row.bytes and ("%.1f"):format(row.bytes / 1e6) or "")
  end
  for _, name in ipairs(names) do
    add(name, count.rows[name])
  end
  add("total", count)
  return table.concat(lines, "\n")
end

return counts
