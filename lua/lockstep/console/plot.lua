--- Draws a curve in Braille characters, each of which is a cell of 2 by 4 dots.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

local BLANK = 0x2800
local DOTS = { [0] = { [0] = 0x01, 0x02, 0x04, 0x40 }, [1] = { [0] = 0x08, 0x10, 0x20, 0x80 } }
local LABEL_WIDTH = 9

local size_kind = check.range("an integer from 2 to 1000", 2, 1000, true)
local OPTIONS = { title = check.string, width = size_kind, height = size_kind }

--- Returns one mean for each column of dots, or false where no value is finite.
---@param values number[]
---@param columns integer
---@return (number|false)[]
local function resample(values, columns)
  local means = {}
  for column = 1, columns do
    local first = (column - 1) * #values // columns + 1
    local sum, count = 0, 0
    for i = first, math.max(first, column * #values // columns) do
      if type(values[i]) ~= "number" then
        errors.raise("plot", "value %d must be a number, got %s", i, errors.describe(values[i]))
      elseif math.abs(values[i]) < 1e300 then
        sum, count = sum + values[i], count + 1
      end
    end
    means[column] = count > 0 and sum / count
  end
  return means
end

---@param means (number|false)[]
---@param height integer
---@return integer[][] cells
---@return number low
---@return number high
local function draw(means, height)
  local low, high, cells = math.huge, -math.huge, {}
  for _, mean in ipairs(means) do
    low, high = math.min(low, mean or low), math.max(high, mean or high)
  end
  for row = 1, height do
    cells[row] = {}
    for column = 1, #means // 2 do
      cells[row][column] = BLANK
    end
  end
  local previous
  for x = 0, #means - 1 do
    local mean = means[x + 1]
    local y = mean and math.floor((high > low and (high - mean) / (high - low) or 0.5) * (4 * height - 1) + 0.5)
    for dot = y and math.min(y, previous or y) or 1, y and math.max(y, previous or y) or 0 do
      local row, column, bit = cells[dot // 4 + 1], x // 2 + 1, DOTS[x % 2][dot % 4]
      row[column] = bit | row[column]
    end
    previous = y
  end
  return cells, low, high
end

--- The values against their positions, as lines of text. Neighbours are averaged to fit the width.
---@param values number[]|lk.Tensor
---@param options? { title?: string, width?: integer, height?: integer }
---@return string
return function(values, options)
  local given = check.options("plot", options, OPTIONS)
  local list = core.is_tensor(values) and values:flatten():tolist() or values --[[@as number[] ]]
  if #check.argument("plot", "values", list, check.table) == 0 then
    errors.raise("plot", "there are no values")
  end
  local columns = core.terminal_columns()
  local room = columns > 0 and math.max(2, columns - LABEL_WIDTH - 3) or 60
  local width, height = math.floor(given.width or math.min(60, room)), math.floor(given.height or 10)
  local cells, low, high = draw(resample(list, 2 * width), height)

  local lines = { given.title }
  for row = 1, height do
    local tick = low <= high and (row == 1 and high or row == height and low)
    local axis = tick and ("%" .. LABEL_WIDTH .. ".4g ┤"):format(tick) or (" "):rep(LABEL_WIDTH) .. " │"
    lines[#lines + 1] = axis .. utf8.char(table.unpack(cells[row]))
  end
  local margin, last = (" "):rep(LABEL_WIDTH + 1), tostring(#list)
  lines[#lines + 1] = margin .. "└" .. ("─"):rep(width)
  lines[#lines + 1] = margin .. " 1" .. (" "):rep(math.max(1, width - 1 - #last)) .. last
  return table.concat(lines, "\n")
end
