--- Writes metrics to a JSON Lines file, as one object for each step. Only rank 0 writes it.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local json = require("lockstep.json")

---@class lk.Log
---@field package path string
---@field package file file*? nil on the other ranks
local Log = { __name = "lockstep.Log" }
Log.__index = Log

local log_kind = check.kind("a Log (a method is called with a colon)", function(value)
  return getmetatable(value) == Log
end)

---@generic T
---@param path string
---@param result T?
---@param reason? string
---@return T
local function written(path, result, reason)
  return result or errors.raise("Log", "cannot write %s: %s", path, tostring(reason):match("[^:]*$"):gsub("^ ", ""))
end

--- Adds a line, and flushes it. A number that JSON lacks becomes "nan", "inf" or "-inf".
---@param step integer
---@param metrics table<string, any> plain data and tensors
function Log:write(step, metrics)
  check.argument("write", "self", self, log_kind)
  local record = { step = math.tointeger(check.argument("write", "the step", step, check.count)) }
  check.argument("write", "the metrics", metrics, check.table)
  if not self.file then
    return
  elseif io.type(self.file) ~= "file" then
    errors.raise("write", "the log %s has been closed", self.path)
  end
  for name, value in next, metrics do
    if core.is_tensor(value) then
      value = (value:numel() == 1 and value.item or value.tolist)(value)
    end
    if math.type(value) == "float" and (value ~= value or math.abs(value) == math.huge) then
      value = value ~= value and "nan" or tostring(value)
    end
    record[name] = record[name] or value
  end
  written(self.path, self.file:write(json.encode(record), "\n"))
  written(self.path, self.file:flush())
end

--- Closes the file, as a <close> variable does.
function Log:close()
  if io.type(check.argument("close", "self", self, log_kind).file) == "file" then
    self.file:close()
  end
end

Log.__close = Log.close
errors.export(Log)

--- Drops the lines after `last_step`, which the resumed run will write again. It also drops a last line that was cut
--- short.
---@param path string
---@param last_step integer
local function rewind(path, last_step)
  local old <close> = io.open(path, "rb")
  local text = old and old:seek("end") and old:seek("set") and old:read("a") or "" -- A pipe cannot seek.
  local kept = text:gsub("([^\n]+)(\n?)", function(line, ending)
    local record = core.decode_json(line)
    local is_later = type(record) == "table" and type(record.step) == "number" and record.step > last_step
    return (is_later or ending == "" and line:find("^{") and not record) and "" or line .. "\n"
  end)
  if kept ~= text then
    written(path, core.replace_file(path, kept))
  end
end

--- A JSON Lines file that rank 0 writes. It starts afresh or, with a step as resume, keeps the lines up to that step.
---@param path string
---@param options? { resume?: integer }
---@return lk.Log
return function(path, options)
  check.argument("Log", "the path", path, check.string)
  local resume = check.options("Log", options, { resume = check.count }).resume
  local self = setmetatable({ path = path }, Log)
  if groups.world():rank() == 0 then
    if resume then
      rewind(path, resume)
    end
    self.file = written(path, io.open(path, resume and "ab" or "wb"))
  end
  return self
end
