---@meta
-- The parts of a tensor that lua/bind defines by hand. Its ops are annotated by scripts/annotate.lua.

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
---@field [integer|table|lk.Tensor] lk.Tensor
---@operator add(lk.Tensor|number): lk.Tensor
---@operator sub(lk.Tensor|number): lk.Tensor
---@operator mul(lk.Tensor|number): lk.Tensor
---@operator div(lk.Tensor|number): lk.Tensor
---@operator idiv(lk.Tensor|number): lk.Tensor
---@operator mod(lk.Tensor|number): lk.Tensor
---@operator pow(lk.Tensor|number): lk.Tensor
---@operator band(lk.Tensor): lk.Tensor
---@operator bor(lk.Tensor): lk.Tensor
---@operator bxor(lk.Tensor): lk.Tensor
---@operator bnot: lk.Tensor
---@operator unm: lk.Tensor
---@operator len: integer
local Tensor = {}

---@param dim integer
---@return integer
---@overload fun(self: lk.Tensor): integer[]
function Tensor:size(dim) end

---@return integer
function Tensor:dim() end

---@return integer
function Tensor:numel() end

---@return integer bytes
function Tensor:element_size() end

---@return boolean
function Tensor:is_contiguous() end

---@return boolean
function Tensor:is_floating_point() end

--- The value of a tensor of one element: a number, or a boolean.
---@return any
function Tensor:item() end

--- Nested tables, or the value itself for a scalar.
---@return any
function Tensor:tolist() end

--- Drops this handle's hold on the memory now, rather than at a collection. Views keep theirs.
function Tensor:free() end

--- Adds to the gradient of every leaf that this tensor depends on.
---@param options? { gradient?: lk.Tensor, retain_graph?: boolean }
function Tensor:backward(options) end

--- Keeps the gradient of a tensor that is no leaf.
function Tensor:retain_grad() end
