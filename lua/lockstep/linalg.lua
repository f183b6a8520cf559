--- The part of torch.linalg that needs no decomposition of a matrix. It is made of ops.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")

---@class lk.linalg
local linalg = { inv = ops.inverse }

local DIMS = check.kind("a dimension or a list of them", function(value)
  return check.integer.accepts(value) or check.list.accepts(value)
end)
local NUMBER = check.range("a number", -math.huge, math.huge)
local ORDER = check.kind('a number or "fro"', function(value)
  return NUMBER.accepts(value) or value == "fro" or value == "nuc"
end)

---@param name string
---@param order lk.Kind
---@param x any
---@return table<string, any>
local function norm_settings(name, order, x, ...)
  check.argument(name, "x", x, check.tensor)
  return read_settings(name, {
    { "ord", order },
    { "dim", DIMS },
    { "keepdim", check.boolean, default = false },
    { "dtype", check.string },
  }, ...)
end

--- The norm of the elements along some dimensions, or all, as one vector.
---@usage lk.linalg.vector_norm(x, ord = 2, dim, keepdim = false, { dtype })
---@param x lk.Tensor
---@return lk.Tensor
function linalg.vector_norm(x, ...)
  local given = norm_settings("vector_norm", NUMBER, x, ...)
  return ops.norm(x, { p = given.ord, dim = given.dim, keepdim = given.keepdim, dtype = given.dtype })
end

---@param name string
---@param x lk.Tensor
---@param given table<string, any>
---@return lk.Tensor
local function matrix_norm(name, x, given)
  local order, dims = given.ord or "fro", given.dim or { -2, -1 }
  if type(dims) ~= "table" or #dims ~= 2 or x:dim() < 2 then
    errors.raise(name, "the norm of a matrix needs two dimensions of x, got shape [%s]", table.concat(x.shape, ", "))
  elseif order == "fro" then
    return ops.norm(x, { dim = dims, keepdim = given.keepdim, dtype = given.dtype })
  elseif order == "nuc" or math.abs(order) ~= 1 and math.abs(order) ~= math.huge then
    errors.raise(name, 'ord must be "fro", 1, -1, math.huge or -math.huge, got %s; there are no singular values',
      errors.describe(order))
  end
  local sums = ops.norm(x, { p = 1, dim = dims[math.abs(order) == 1 and 1 or 2], keepdim = true, dtype = given.dtype })
  -- The greatest of no sums is 0, which is also their sum.
  return (order < 0 and ops.amin or sums:numel() > 0 and ops.amax or ops.sum)(sums, dims, given.keepdim)
end

--- The norm of each matrix: "fro", or the greatest sum of a column (1) or a row (math.huge). A negative ord takes the
--- least.
---@usage lk.linalg.matrix_norm(x, ord = "fro", dim = { -2, -1 }, keepdim = false, { dtype })
---@param x lk.Tensor
---@return lk.Tensor
function linalg.matrix_norm(x, ...)
  return matrix_norm("matrix_norm", x, norm_settings("matrix_norm", ORDER, x, ...))
end

--- matrix_norm along two dimensions, and vector_norm along one. With neither ord nor dim, the 2-norm of all of x.
---@usage lk.linalg.norm(x, ord, dim, keepdim = false, { dtype })
---@param x lk.Tensor
---@return lk.Tensor
function linalg.norm(x, ...)
  local given = norm_settings("norm", ORDER, x, ...)
  local count = type(given.dim) == "table" and #given.dim or given.dim and 1 or given.ord and x:dim() or 1
  if count == 2 or type(given.ord) == "string" then
    return matrix_norm("norm", x, given)
  elseif count ~= 1 then
    errors.raise("norm", "expected 1 or 2 dimensions, got %d; use vector_norm for more", count)
  end
  return ops.norm(x, { p = given.ord, dim = given.dim, keepdim = given.keepdim, dtype = given.dtype })
end

local ALONG = { { "dim", check.integer, default = -1 } }

--- The cross products along dim.
---@usage lk.linalg.cross(a, b, { dim = -1 })
---@param a lk.Tensor
---@param b lk.Tensor
---@return lk.Tensor
function linalg.cross(a, b, ...)
  return ops.cross(a, b, read_settings("cross", ALONG, ...).dim)
end

--- The inner products along dim. a and b broadcast.
---@usage lk.linalg.vecdot(a, b, { dim = -1 })
---@param a lk.Tensor
---@param b lk.Tensor
---@return lk.Tensor
function linalg.vecdot(a, b, ...)
  check.argument("vecdot", "a", a, check.tensor)
  check.argument("vecdot", "b", b, check.tensor)
  return ops.sum(a * b, read_settings("vecdot", ALONG, ...).dim)
end

local DIAGONAL = {
  { "offset", check.integer, default = 0 },
  { "dim1", check.integer, default = -2 },
  { "dim2", check.integer, default = -1 },
}

--- lk.diagonal, of the last two dimensions unless others are given.
---@usage lk.linalg.diagonal(x, { offset = 0, dim1 = -2, dim2 = -1 })
---@param x lk.Tensor
---@return lk.Tensor
function linalg.diagonal(x, ...)
  local given = read_settings("diagonal", DIAGONAL, ...)
  return ops.diagonal(x, given.offset, given.dim1, given.dim2)
end

--- Each square matrix, or its inverse for a negative n, multiplied by itself so many times.
---@param x lk.Tensor
---@param n integer
---@return lk.Tensor
function linalg.matrix_power(x, n, ...)
  check.nothing("matrix_power", ...)
  check.argument("matrix_power", "x", x, check.tensor)
  check.argument("matrix_power", "n", n, check.integer)
  if x:dim() < 2 or x:size(-1) ~= x:size(-2) then
    errors.raise("matrix_power", "expected a square matrix or a batch of them, got shape [%s]",
      table.concat(x.shape, ", "))
  end
  if n == 0 then -- The identity stays in the graph, with a gradient of 0.
    return ops.clone(x):copy_(ops.eye(x:size(-1), { dtype = x.dtype, device = x.device }))
  end
  local function raised(base, exponent)
    if exponent == 1 then
      return base
    end
    local even = raised(ops.matmul(base, base), exponent >> 1)
    return exponent & 1 == 1 and ops.matmul(even, base) or even
  end
  return raised(n < 0 and ops.inverse(x) or ops.clone(x), math.abs(n))
end

return errors.export(linalg)
