--- A Lua function's instructions, for the two questions that Lua gives no hook for: whether a variable only counts, and
--- whether a boolean came from a comparison. The format is that of Lua 5.4's ldump.c and lopcodes.h.
local bytecode = {}

local HEADER_BYTES, ABSOLUTE_LINE, OFFSET = 32, -128, 127
local NAMES = { [0] = "MOVE", [6] = "LFALSESKIP", [9] = "GETUPVAL", [10] = "SETUPVAL", [21] = "ADDI", [56] = "JMP" }
NAMES[61], NAMES[74], NAMES[75] = "EQI", "FORPREP", "TFORPREP"

---@class lk.Instruction
---@field name string? nil for those that nothing here looks for
---@field a integer
---@field b integer
---@field signed_b integer
---@field signed_c integer
---@field line integer? nil if the function was stripped

---@class lk.Prototype
---@field code lk.Instruction[]
---@field upvalues (integer|false)[] for each, its place among the enclosing function's, if it is one of those
---@field children lk.Prototype[]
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
    local b, c = word >> 16 & 0xFF, word >> 24
    return { name = NAMES[word & 0x7F], a = word >> 7 & 0xFF, b = b, signed_b = b - OFFSET, signed_c = c - OFFSET }
  end)
  self:list(function()
    local kind = self:take("B") & 0x0F
    return kind == 3 and self:take("j") or kind == 4 and self:skip_string()
  end)
  prototype.upvalues = self:list(function()
    local is_local, place = self:take("c3"):byte(1, 2)
    return is_local == 0 and place + 1
  end)
  prototype.children = self:list(function() return self:prototype() end)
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

--- Whether the four instructions from this one are `n = n + 1`, or another positive step, with no copy kept.
---@param prototype lk.Prototype
---@param at integer of a GETUPVAL
---@return boolean
local function is_increment(prototype, at)
  local get, add, _, set = table.unpack(prototype.code, at, at + 3)
  return add.name == "ADDI" and add.a == get.a and add.b == get.a and add.signed_c > 0
    and set.name == "SETUPVAL" and set.a == get.a and set.b == get.b and not local_in(prototype, get.a, at + 3)
end

---@param prototype lk.Prototype
---@param place integer
---@return number
local function last_telling_count(prototype, place)
  local code, last, added, has_branched, at = prototype.code, -math.huge, 0, false, 1
  while code[at] do
    local this, following = code[at], code[at + 1]
    has_branched = has_branched or this.name == "JMP" or this.name == "FORPREP" or this.name == "TFORPREP"
    if (this.name == "GETUPVAL" or this.name == "SETUPVAL") and this.b + 1 == place then
      if this.name == "SETUPVAL" or not this.line then
        return math.huge
      elseif is_increment(prototype, at) then
        added, at = added + (has_branched and 0 or following.signed_c), at + 3
      elseif following.name == "EQI" and following.a == this.a and not local_in(prototype, this.a, at + 1) then
        last = math.max(last, following.signed_b - added)
      else
        return math.huge
      end
    end
    at = at + 1
  end
  for _, child in ipairs(prototype.children) do
    for inner, outer in ipairs(child.upvalues) do
      last = outer == place and math.max(last, last_telling_count(child, inner)) or last
    end
  end
  return last
end

--- Once a numeric upvalue is greater than the result, its value makes no difference to what the function does. That
--- is so if the function only adds to it, or also tests it as in `calls == 1`. Any other use gives math.huge.
---@param fn function written in Lua
---@param place integer of the upvalue
---@return number
function bytecode.last_telling_count(fn, place)
  return last_telling_count(prototype_of(fn), place)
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
