-- Draws each workload's ratio and its target as an SVG chart, on a logarithmic scale.
local report = require("report")

local WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 720, 130, 70, 44, 28, 16
local TICKS = { 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000 }

---@param ratio number
---@return number
local function x_of(ratio)
  return LEFT + (WIDTH - LEFT - RIGHT) * math.min(math.log(math.max(ratio, 1), TICKS[#TICKS]), 1)
end

---@param results bench.Result[] each with samples of PyTorch
---@param device string
---@return string
return function(results, device)
  local parts, bottom = {}, TOP + ROW * #results
  local function add(pattern, ...)
    parts[#parts + 1] = pattern:format(...)
  end
  local function text(x, y, anchor, content)
    add('<text x="%.0f" y="%.0f" text-anchor="%s">%s</text>', x, y, anchor, content)
  end
  local function upright(x, from, to, colour, width)
    add('<path d="M%.0f %.0fV%.0f" stroke="%s" stroke-width="%d"/>', x, from, to, colour, width)
  end

  add('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13">', WIDTH,
    bottom + 30)
  add('<rect width="100%%" height="100%%" fill="white"/>')
  text(LEFT, 24, "start", "Times as fast as PyTorch. A black mark is the target.")
  for _, tick in ipairs(TICKS) do
    upright(x_of(tick), TOP, bottom, "#ddd", 1)
    text(x_of(tick), bottom + 18, "middle", tick)
  end
  for index, result in ipairs(results) do
    local ratio, target = report.ratio(result.pytorch, result.lockstep), result.workload.target[device] or 1
    local top = TOP + ROW * (index - 1) + (ROW - BAR) / 2
    text(LEFT - 8, top + 13, "end", result.workload.name)
    add('<rect x="%d" y="%.0f" width="%.0f" height="%d" fill="%s"/>', LEFT, top, x_of(ratio) - LEFT, BAR,
      ratio >= target and "#4c8fc7" or "#e0903f")
    upright(x_of(target), top - 3, top + BAR + 3, "black", 2)
    text(x_of(math.max(ratio, target)) + 8, top + 13, "start", report.figure(ratio) .. " ×")
  end
  add("</svg>\n")
  return table.concat(parts, "\n")
end
