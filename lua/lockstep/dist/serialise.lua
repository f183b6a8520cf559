--- Turns plain Lua data and tensors into bytes, and back. What arrives is only ever read as data.
local core = require("lockstep.core")
local ordered_pairs = require("lockstep.pairs")
local repeats = require("lockstep.repeats")
require("lockstep.tensor")

local serialise = {}

local DEEPEST = 1000 -- a checkpoint's index travels this way, with three tables for each level of its contents

--- The error is raised as a table, so that the caller can tell it from any other.
---@param format string
local function refuse(format, ...)
  error({ reason = format:format(...) }, 0)
end

---@param parts string[]
---@param value any
---@param open table<table, true> the tables on the path
---@param depth integer
local function write(parts, value, open, depth)
  local kind = math.type(value) or type(value)
  if value == nil or kind == "boolean" then
    parts[#parts + 1] = value == nil and "-" or value and "T" or "F"
  elseif kind == "integer" or kind == "float" then
    parts[#parts + 1] = kind == "integer" and ("<c1j"):pack("i", value) or ("<c1n"):pack("f", value)
  elseif kind == "string" then
    parts[#parts + 1] = ("<c1s8"):pack("s", value)
  elseif core.is_tensor(value) then
    parts[#parts + 1] = ("<c1s1s1s8"):pack("x", value.dtype, value.device, core.to_bytes(value))
    write(parts, value.shape, open, depth)
  elseif kind ~= "table" then
    refuse("a %s cannot be sent, only plain data and tensors", kind)
  elseif open[value] or depth > DEEPEST then
    refuse(open[value] and "the table holds itself (a cycle)" or "tables are nested deeper than %d", DEEPEST)
  else
    open[value] = true
    parts[#parts + 1] = "{"
    for key, entry in ordered_pairs(value) do
      write(parts, key, open, depth + 1)
      write(parts, entry, open, depth + 1)
    end
    parts[#parts + 1] = "-"
    open[value] = nil
  end
end

--- Returns the bytes, or nil and the reason why there are none.
---@param value any
---@return string?, string?
function serialise.encode(value)
  local parts, problem = {}, repeats.problem(value)
  if problem then
    return nil, problem
  end
  local ok, failure = pcall(write, parts, value, {}, 1)
  if ok then
    return table.concat(parts)
  end
  return nil, type(failure) == "table" and failure.reason or tostring(failure)
end

local CONSTANTS, FORMATS = { T = true, F = false }, { i = "<j", f = "<n", s = "<s8" }

---@param bytes string
---@param at integer
---@param depth integer
---@return any value
---@return integer next
local function read(bytes, at, depth)
  local tag = bytes:sub(at, at)
  if tag == "-" or CONSTANTS[tag] ~= nil then
    return CONSTANTS[tag], at + 1
  elseif FORMATS[tag] then
    return string.unpack(FORMATS[tag], bytes, at + 1)
  elseif tag == "x" and depth <= DEEPEST + 1 then
    local dtype, device, data, after = string.unpack("<s1s1s8", bytes, at + 1)
    local shape, following = read(bytes, after, depth + 1)
    -- The sender's GPU is not this rank's to use.
    return core.from_bytes(data, shape, dtype):to(device:find("^cpu") and device or core.job_device()), following
  end
  assert(tag == "{" and depth <= DEEPEST + 2, "a peer sent a damaged object")
  local result = {}
  local key, following = read(bytes, at + 1, depth + 1)
  while key ~= nil do
    result[key], following = read(bytes, following, depth + 1)
    key, following = read(bytes, following, depth + 1)
  end
  return result, following
end

---@param bytes string
---@return any
function serialise.decode(bytes)
  return (read(bytes, 1, 1))
end

return serialise
