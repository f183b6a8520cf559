--- Cuts a tensor into runs of elements in row-major order, so that saving and loading need only a little memory. The
--- cuts depend only on the shape, and so are the same on every rank and for every layout.
local ops = require("lockstep.ops")

local pieces = {}

local MOST_ELEMENTS = 1 << 17

---@class lk.Piece
---@field rows { [1]: integer, [2]: integer }[] the first position and the length in each leading dimension
---@field offset integer the elements before it
---@field count integer

---@param shape integer[]
---@param first integer
---@return integer
local function elements_from(shape, first)
  local count = 1
  for dim = first, #shape do
    count = count * shape[dim]
  end
  return count
end

---@param list lk.Piece[]
---@param shape integer[]
---@param rows table
---@param length integer of the last of `rows`
local function cut(list, shape, rows, length)
  local dim, last = #rows + 1, list[#list]
  local count = length * elements_from(shape, dim)
  if count <= MOST_ELEMENTS then
    list[#list + 1] = count > 0 and { rows = rows, offset = last and last.offset + last.count or 0, count = count } or
      nil
    return
  end
  local step = math.max(MOST_ELEMENTS // elements_from(shape, dim + 1), 1)
  for first = 1, shape[dim], step do
    local narrower = table.move(rows, 1, #rows, 1, {})
    narrower[dim] = { first, math.min(step, shape[dim] - first + 1) }
    cut(list, shape, narrower, narrower[dim][2])
  end
end

--- Most tensors are one piece, and many are of one size.
---@type table<integer, lk.Piece[]>
local wholes = setmetatable({}, { __mode = "v" })

---@param shape integer[]
---@return lk.Piece[] list not to be changed
function pieces.of(shape)
  local list, count = {}, elements_from(shape, 1)
  if count > 0 and count <= MOST_ELEMENTS then
    wholes[count] = wholes[count] or { { rows = {}, offset = 0, count = count } }
    return wholes[count]
  end
  cut(list, shape, {}, 1)
  return list
end

---@param tensor lk.Tensor
---@param piece lk.Piece
---@return lk.Tensor view with no history
function pieces.view(tensor, piece)
  local view = tensor:detach()
  for dim, range in ipairs(piece.rows) do
    view = view:narrow(dim, range[1], range[2])
  end
  return view
end

--- Allocates room on the CPU for one piece of any of these tensors.
---@param tensors table<any, { shape: integer[], dtype: string }>
---@return fun(dtype: string, piece: lk.Piece): lk.Tensor buffer flat, and good until the next call
function pieces.buffers(tensors)
  local sizes, buffers = {}, {}
  for _, about in next, tensors do
    sizes[about.dtype] = math.max(sizes[about.dtype] or 0, math.min(elements_from(about.shape, 1), MOST_ELEMENTS))
  end
  for dtype, size in next, sizes do
    buffers[dtype] = ops.empty({ size }, { dtype = dtype, device = "cpu" })
  end
  return function(dtype, piece)
    return buffers[dtype]:narrow(1, 1, piece.count)
  end
end

--- Returns an outline: a tensor of this shape and dtype that takes no memory, and whose values mean nothing.
---@param about { shape: integer[], dtype: string }
---@return lk.Tensor
function pieces.outline(about)
  return ops.empty({}, { dtype = about.dtype, device = "cpu" }):expand(about.shape)
end

return pieces
