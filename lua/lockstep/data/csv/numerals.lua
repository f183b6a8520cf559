--- Reads numbers as spreadsheets write them: 1234.5, 1,234.5, 1.234,5, 1 234,5 and 1'234.5.
local numerals = {}

local SPECIAL = { nan = 0 / 0, inf = math.huge, infinity = math.huge }
local MISSING = { [""] = true, na = true, ["n/a"] = true, ["#n/a"] = true, null = true, ["?"] = true, ["-"] = true }

---@param field string
---@return boolean
function numerals.is_missing(field)
  return MISSING[field:lower()] == true
end

--- Returns the digits without their separators, if those are all alike and stand between groups of three.
---@param whole string
---@return string?
local function ungrouped(whole)
  local head, separator, rest = whole:match("^([1-9]%d?%d?)([., '])(.*)$")
  local leftover = head and (separator .. rest):gsub("[" .. separator .. "]%d%d%d", "")
  return leftover == "" and head .. rest:gsub("%D", "") or nil
end

--- Returns the field's value, if it has one with that decimal mark, and whether the other mark groups its digits.
---@param field string
---@param decimal string
---@return number? value
---@return boolean? grouped
function numerals.read(field, decimal)
  local sign, whole, rest = field:match(decimal == "." and "^([+-]?)([%d, ']*)(.*)$" or "^([+-]?)([%d. ']*)(.*)$")
  if whole == "" and SPECIAL[rest:lower()] then
    return sign == "-" and -SPECIAL[rest:lower()] or SPECIAL[rest:lower()]
  end
  local digits = whole:find("%D") and ungrouped(whole) or whole
  local fraction, exponent = rest:match(decimal == "." and "^%.(%d*)(.*)$" or "^,(%d*)(.*)$")
  exponent = exponent or rest
  if digits:find("%D") or exponent ~= "" and not exponent:find("^[eE][+-]?%d+$") then
    return nil
  end
  return tonumber(sign .. digits .. (fraction and "." .. fraction or "") .. exponent), whole:find("[.,]") ~= nil
end

--- Tries both decimal marks.
---@param field string
---@return boolean
function numerals.is_number(field)
  return (numerals.read(field, ".") or numerals.read(field, ",")) ~= nil
end

--- Returns the decimal mark, if the field is a number with only one of them, and whether the other then groups its
--- digits.
---@param field string
---@return string? mark
---@return boolean? grouped
function numerals.shown_mark(field)
  if not field:find("[.,]") then
    return nil
  end
  local with_point, grouped_by_commas = numerals.read(field, ".")
  local with_comma, grouped_by_points = numerals.read(field, ",")
  if with_point and not with_comma then
    return ".", grouped_by_commas
  elseif with_comma and not with_point then
    return ",", grouped_by_points
  end
end

return numerals
