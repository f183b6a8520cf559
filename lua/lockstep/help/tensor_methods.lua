---@meta
-- Declares the fields and methods of a tensor that lua/bind writes in C, for editors and for :help. Nothing runs this
-- file. A tensor's ops are annotated by scripts/annotate.lua.

---@class lk.Tensor: lk.TensorMethods
---@field shape integer[]
---@field ndim integer
---@field dtype string
---@field device string
---@field requires_grad boolean
---@field is_leaf boolean
---@field grad lk.Tensor?
---@field grad_fn string? the op that made it
---@field data lk.Tensor the same as detach()
---@field T lk.Tensor the same as t()
---@field mT lk.Tensor the same as transpose(-2, -1)
---@field [integer|table|lk.Tensor] lk.Tensor
---@operator add(lk.Tensor|number): lk.Tensor
---@operator sub(lk.Tensor|number): lk.Tensor
---@operator mul(lk.Tensor|number): lk.Tensor
---@operator div(lk.Tensor|number): lk.Tensor
---@operator idiv(lk.Tensor|number): lk.Tensor
---@operator mod(lk.Tensor|number): lk.Tensor
---@operator pow(lk.Tensor|number): lk.Tensor
---@operator band(lk.Tensor|integer): lk.Tensor
---@operator bor(lk.Tensor|integer): lk.Tensor
---@operator bxor(lk.Tensor|integer): lk.Tensor
---@operator shl(lk.Tensor|integer): lk.Tensor
---@operator shr(lk.Tensor|integer): lk.Tensor
---@operator bnot: lk.Tensor
---@operator unm: lk.Tensor
---@operator len: integer
local Tensor = {}

--- The length of a dimension, counted from 1, or with none the shape.
---@usage x:size(dim)
---@param dim integer
---@return integer
---@overload fun(self: lk.Tensor): integer[]
function Tensor:size(dim) end

--- The number of dimensions.
---@usage x:dim()
---@return integer
function Tensor:dim() end

--- The number of elements.
---@usage x:numel()
---@return integer
function Tensor:numel() end

--- The bytes of one element.
---@usage x:element_size()
---@return integer bytes
function Tensor:element_size() end

--- Whether the elements lie in row-major order, or in that of memory_format, with no gaps.
---@usage x:is_contiguous({ memory_format })
---@param options? { memory_format?: string }
---@return boolean
function Tensor:is_contiguous(options) end

--- Whether the dtype is float32, float64, bfloat16 or float16.
---@usage x:is_floating_point()
---@return boolean
function Tensor:is_floating_point() end

--- The only element, as a Lua value.
---@usage x:item()
---@return any
function Tensor:item() end

--- The elements, as nested Lua lists.
---@usage x:tolist()
---@return any
function Tensor:tolist() end

--- Lets go of the memory now, without waiting for the collector. Any later use is an error.
---@usage x:free()
function Tensor:free() end

--- Adds to the grad of every leaf that this depends on. A tensor of several elements needs a gradient.
---@usage x:backward({ gradient, retain_graph, create_graph })
---@param options? { gradient?: lk.Tensor, retain_graph?: boolean }
function Tensor:backward(options) end

--- Makes backward keep this result's gradient in its grad, as it does a leaf's.
---@usage x:retain_grad()
function Tensor:retain_grad() end
