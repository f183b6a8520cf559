--- JSON. Objects and arrays are plain tables, and integers stay apart from floats.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ordered_pairs = require("lockstep.pairs")
local repeats = require("lockstep.repeats")

local json = {}

--- Stands for null, which as nil would leave a gap in an array.
json.null = core.json_null

local DEEPEST = 1000
local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

---@param text string
---@return string
local function quoted(text)
  if not utf8.len(text) then
    errors.raise("json.encode", "a string is not UTF-8, from its byte %d", select(2, utf8.len(text)))
  end
  return '"' .. text:gsub('[\0-\31"\\]', function(character)
    return ESCAPES[character] or ("\\u%04x"):format(character:byte())
  end) .. '"'
end

--- No more digits than it takes to read the same float back.
---@param value number
---@return string
local function float_text(value)
  if value ~= value or math.abs(value) == math.huge then
    errors.raise("json.encode", "JSON has no way to write %s", errors.describe(value))
  end
  local text = ""
  for digits = 15, 17 do
    text = ("%." .. digits .. "g"):format(value):gsub(",", ".") -- whatever the locale
    if tonumber(text) == value then
      break
    end
  end
  return text:find("[.e]") and text or text .. ".0"
end

---@param value any
---@param depth integer
---@return string
local function encode(value, depth)
  local kind = math.type(value) or type(value)
  if value == nil or value == json.null then
    return "null"
  elseif kind == "boolean" or kind == "integer" then
    return tostring(value)
  elseif kind == "float" then
    return float_text(value)
  elseif kind == "string" then
    return quoted(value)
  elseif kind ~= "table" then
    errors.raise("json.encode", "JSON has no way to write %s", errors.describe(value))
  elseif depth > DEEPEST then
    errors.raise("json.encode", "a table holds itself, or tables are nested deeper than %d", DEEPEST)
  end
  local parts, is_array = {}, true
  for key, entry in ordered_pairs(value) do
    is_array = is_array and key == #parts + 1
    if not is_array and (type(key) ~= "string" or rawget(value, 1) ~= nil) then
      errors.raise("json.encode", "a table must be a list with no gaps, or have only strings as keys")
    end
    parts[#parts + 1] = (is_array and "" or quoted(key) .. ":") .. encode(entry, depth + 1)
  end
  return (is_array and "[%s]" or "{%s}"):format(table.concat(parts, ","))
end

--- One line, with keys sorted. An empty table is an empty array.
---@param value any
---@return string
function json.encode(value)
  local problem = repeats.problem(value)
  if problem then
    errors.raise("json.encode", "%s", problem)
  end
  return encode(value, 1)
end

--- The value. It takes Python's NaN and Infinity, and gives the nearest float for an integer beyond 64 bits. A repeated
--- key is an error.
---@param text string
---@return any
function json.decode(text)
  local value, problem = core.decode_json(check.argument("json.decode", "the text", text, check.string))
  if problem then
    errors.raise("json.decode", "%s", problem)
  end
  return value
end

--- Decodes a file, which may be gzipped or begin with a byte-order mark.
---@param path string
---@return any
function json.read(path)
  local text = core.read_text("json.read", check.argument("json.read", "the path", path, check.string))
  local value, problem = core.decode_json(text)
  if problem then
    errors.raise("json.read", "%s is not valid JSON: %s", path, problem)
  end
  return value
end

return errors.export(json)
