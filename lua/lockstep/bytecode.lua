--- A Lua function's instructions, for the two questions that Lua gives no hook for: whether a boolean came from a
--- comparison, and which fields a module's code names. The format is that of Lua 5.4's ldump.c and lopcodes.h.
local bytecode = {}

local HEADER_BYTES, ABSOLUTE_LINE = 32, -128
local NAMES = { [0] = "MOVE", [6] = "LFALSESKIP" }

---@class lk.Instruction
---@field name string? nil for those that nothing here looks for
---@field a integer
---@field b integer
---@field line integer? nil if the function was stripped

---@class lk.Prototype
---@field code lk.Instruction[]
---@field locals { first: integer, last: integer }[] the instructions at which each is in scope

---@class lk.Dump
---@field package bytes string
---@field package at integer
local Dump = {}
Dump.__index = Dump

---@param format string
---@return any
---@package
function Dump:take(format)
  local value, at = format:unpack(self.bytes, self.at)
  self.at = at
  return value
end

---@return integer
---@package
function Dump:size()
  local size = 0
  repeat
    local byte = self:take("B")
    size = size << 7 | byte & 0x7F
  until byte >= 0x80
  return size
end

---@package
function Dump:skip_string()
  local size = self:size()
  self.at = self.at + math.max(size - 1, 0)
end

---@param read fun(): any
---@return any[]
---@package
function Dump:list(read)
  local list = {}
  for i = 1, self:size() do
    list[i] = read()
  end
  return list
end

---@return lk.Prototype
---@package
function Dump:prototype()
  self:skip_string()
  local line, prototype = self:size(), {}
  self:size()
  self:take("c3")
  prototype.code = self:list(function()
    local word = self:take("I4")
    return { name = NAMES[word & 0x7F], a = word >> 7 & 0xFF, b = word >> 16 & 0xFF }
  end)
  self:list(function()
    local kind = self:take("B") & 0x0F
    return kind == 3 and self:take("j") or kind == 4 and self:skip_string()
  end)
  self:list(function() self:take("c3") end) -- the upvalues
  self:list(function() self:prototype() end)
  local steps = self:list(function() return self:take("b") end)
  local absolute, used = self:list(function() return self:size() and self:size() end), 0
  for at, step in ipairs(steps) do
    used = used + (step == ABSOLUTE_LINE and 1 or 0)
    line = step == ABSOLUTE_LINE and absolute[used] or line + step
    prototype.code[at].line = line
  end
  prototype.locals = self:list(function()
    self:skip_string()
    return { first = self:size() + 1, last = self:size() }
  end)
  self:list(function() self:skip_string() end)
  return prototype
end

---@type table<function, lk.Prototype>
local known = setmetatable({}, { __mode = "k" })

---@param fn function written in Lua
---@return lk.Prototype
local function prototype_of(fn)
  known[fn] = known[fn] or setmetatable({ bytes = string.dump(fn), at = HEADER_BYTES + 1 }, Dump):prototype()
  return known[fn]
end

--- The local variable that a register holds at an instruction, or nil for a temporary value.
---@param prototype lk.Prototype
---@param register integer
---@param at integer
---@return { first: integer, last: integer }?
local function local_in(prototype, register, at)
  for _, variable in ipairs(prototype.locals) do
    if variable.first <= at and at <= variable.last then
      if register == 0 then
        return variable
      end
      register = register - 1
    end
  end
  return nil
end

--- Returns the names among a function's constants, which include those of the fields that it reads.
---@param fn function written in Lua
---@return table<string, true>
function bytecode.names_in(fn)
  local code, names = string.dump(fn, true), {}
  for size, first in code:gmatch("\4([\x82-\xA9])()") do
    local name = code:sub(first --[[@as integer]], first + size:byte() - 0x82)
    names[name] = name:find("^[%a_][%w_]*$") and true or nil
  end
  return names
end

--- Whether a line makes a boolean by a comparison, or reads a local variable that was declared as one.
---@param fn function written in Lua
---@param line integer
---@return boolean
function bytecode.uses_comparison(fn, line)
  local prototype = prototype_of(fn)
  for at, this in ipairs(prototype.code) do
    if this.line == line then
      local variable = this.name == "MOVE" and local_in(prototype, this.b, at)
      for made = variable and variable.first - 1 or at, 1, -1 do
        local maker = prototype.code[made]
        if maker.name == "LFALSESKIP" and (not variable or maker.a == this.b) then
          return true
        elseif not variable or maker.line ~= prototype.code[variable.first - 1].line then
          break
        end
      end
    end
  end
  return false
end

return bytecode
