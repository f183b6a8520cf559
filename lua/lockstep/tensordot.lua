--- lk.tensordot is written in Lua, since no op's signature can hold its pair of lists.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")

local DIMS = check.kind("a count, or two lists of as many dimensions", function(value)
  return check.count.accepts(value) or check.list.accepts(value) and #value == 2
    and check.list.accepts(value[1]) and check.list.accepts(value[2]) and #value[1] == #value[2]
end)

--- Gives x as a matrix, with the summed dimensions in its columns.
---@param x lk.Tensor
---@param summed integer[]
---@param sizes integer[] the sizes of the other dimensions are added to this
---@return lk.Tensor
local function as_matrix(x, summed, sizes)
  local last, rows, columns = {}, 1, 1
  for i = 1, #summed do
    last[i] = i - #summed - 1
  end
  local moved = #summed > 0 and ops.movedim(x, summed, last) or x
  for dim, size in ipairs(moved.shape) do
    if dim <= x:dim() - #summed then
      sizes[#sizes + 1], rows = size, rows * size
    else
      columns = columns * size
    end
  end
  return ops.reshape(moved, { rows, columns })
end

---@param a any
---@param b any
---@return lk.Tensor
return function(a, b, ...)
  check.argument("tensordot", "a", a, check.tensor)
  check.argument("tensordot", "b", b, check.tensor)
  local dims = read_settings("tensordot", { { "dims", DIMS, default = 2 } }, ...).dims
  if type(dims) == "number" then
    local count = dims
    if count > math.min(a:dim(), b:dim()) then
      errors.raise("tensordot", "cannot sum over %s dimensions of shapes [%s] and [%s]", count,
        table.concat(a.shape, ", "), table.concat(b.shape, ", "))
    end
    dims = { {}, {} }
    for i = 1, count do
      dims[1][i], dims[2][i] = i - count - 1, i
    end
  end
  for i, first in ipairs(dims[1]) do
    local second = dims[2][i]
    local left, right = a:size(first), b:size(second)
    if left == 1 and right ~= 1 then -- As in PyTorch, a size of 1 broadcasts.
      b = ops.sum(b, second, true, { dtype = b.dtype })
    elseif right == 1 and left ~= 1 then
      a = ops.sum(a, first, true, { dtype = a.dtype })
    elseif left ~= right then
      errors.raise("tensordot", "dimension %d of a has size %d, but dimension %d of b has size %d", first, left, second,
        right)
    end
  end
  local sizes = {}
  local rows = as_matrix(a, dims[1], sizes)
  return ops.reshape(ops.matmul(rows, ops.t(as_matrix(b, dims[2], sizes))), sizes)
end
