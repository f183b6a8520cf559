--- Token ids in a file that is mapped into memory, and so may be larger than it.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")

---@class lk.TokenFile
---@field package handle userdata
---@field package length integer
local TokenFile = { __name = "lockstep.TokenFile" }
TokenFile.__index = TokenFile

--- In bytes, negated for a signed type.
local WIDTHS = { uint8 = 1, uint16 = 2, uint32 = 4, uint64 = 8, int8 = -1, int16 = -2, int32 = -4, int64 = -8 }

local dtype_kind = check.one_of("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")

local file_kind = check.kind("a TokenFile (a method is called with a colon)", function(value)
  return getmetatable(value) == TokenFile
end)

---@return integer
function TokenFile:__len()
  return self.length
end

--- `count` tokens, as int64 on the CPU.
---@param first integer from 1, or from the end when negative
---@param count integer
---@return lk.Tensor
function TokenFile:read(first, count)
  check.argument("read", "self", self, file_kind)
  if check.argument("read", "first", first, check.integer) == 0 then
    errors.raise("read", "positions count from 1, so first cannot be 0")
  end
  local start = ops.full({}, first > 0 and first - 1 or self.length + first, { dtype = "int64" })
  return core.token_windows(self.handle, start, check.argument("read", "count", count, check.count))
end

--- A row of `length` tokens for each start, as int64 on the CPU.
---@param starts lk.Tensor which count from 0, as all positions in a tensor do
---@param length integer
---@return lk.Tensor
function TokenFile:windows(starts, length)
  return core.token_windows(check.argument("windows", "self", self, file_kind).handle, starts, length)
end

--- Lets go of the file.
function TokenFile:close()
  core.close_tokens(check.argument("close", "self", self, file_kind).handle)
end

TokenFile.__close = TokenFile.close
errors.export(TokenFile)

--- A file of token ids, for :read(first, count), :windows(starts, length) and #.
---@param path string
---@param options? { dtype?: string } an integer type, which is needed unless the file has a header
---@return lk.TokenFile
return function(path, options)
  local dtype = check.options("TokenFile", options, { dtype = dtype_kind }).dtype
  local handle, length = core.open_tokens(path, WIDTHS[dtype] or 0)
  return setmetatable({ handle = handle, length = length }, TokenFile)
end
