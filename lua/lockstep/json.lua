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

--- Most tables in a large document are short lists, for which ordering the keys would be most of the work.
---@param value table
---@return boolean
local function is_plain_list(value)
  local count = 0
  for key in next, value do
    count = count + 1
    if key ~= count then
      return false
    end
  end
  return getmetatable(value) == nil
end

--- The pieces of the text so far. A document repeats its keys and many of its floats, so each is written out once.
---@class lk.JsonWriter
---@field [integer] string
---@field texts table<string|number, string>

---@param writer lk.JsonWriter
---@param value string|number
---@return string
local function text_of(writer, value)
  if value == 0 then -- as a key, -0.0 is 0
    return float_text(value --[[@as number]])
  end
  local text = writer.texts[value] or type(value) == "string" and quoted(value) or float_text(value --[[@as number]])
  writer.texts[value] = text
  return text
end

---@param writer lk.JsonWriter
---@param size integer the pieces that it has
---@param value any
---@param depth integer
---@return integer size
local function write(writer, size, value, depth)
  local kind = type(value)
  if kind == "string" or kind == "number" and math.type(value) == "float" then
    writer[size + 1] = text_of(writer, value)
    return size + 1
  elseif kind == "number" or kind == "boolean" then
    writer[size + 1] = tostring(value)
    return size + 1
  elseif value == nil or value == json.null then
    writer[size + 1] = "null"
    return size + 1
  elseif kind ~= "table" then
    errors.raise("json.encode", "JSON has no way to write %s", errors.describe(value))
  elseif depth > DEEPEST then
    errors.raise("json.encode", "a table holds itself, or tables are nested deeper than %d", DEEPEST)
  end
  local count, is_array = 0, true
  for key, entry in (is_plain_list(value) and ipairs or ordered_pairs)(value) do
    count = count + 1
    is_array = is_array and key == count
    if not is_array and (type(key) ~= "string" or rawget(value, 1) ~= nil) then
      errors.raise("json.encode", "a table must be a list with no gaps, or have only strings as keys")
    end
    size = size + 1
    writer[size] = count > 1 and "," or is_array and "[" or "{"
    if not is_array then
      writer[size + 1], writer[size + 2], size = text_of(writer, key), ":", size + 2
    end
    size = write(writer, size, entry, depth + 1)
  end
  writer[size + 1] = count == 0 and "[]" or is_array and "]" or "}"
  return size + 1
end

--- One line, with keys sorted. An empty table is an empty array.
---@param value any
---@return string
function json.encode(value)
  local problem = repeats.problem(value)
  if problem then
    errors.raise("json.encode", "%s", problem)
  end
  local writer = { texts = {} }
  return table.concat(writer, "", 1, write(writer, 0, value, 1))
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
