--- Completes the tensor class: ops as methods, operators, and the few methods written in Lua.
local aliases = require("lockstep.aliases")
local check = require("lockstep.check")
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local scope = require("lockstep.scope")
require("lockstep.shape")

---@class lk.Tensor
local Tensor = core.tensor_methods

for _, op in ipairs(core.ops) do
  if not op.functional and (op.signature:find("^tensor ") or op.signature:find("^operand ")) then
    Tensor[op.name] = op.strict_call or op.call
  end
end

Tensor.backward = core.backward
Tensor.retain_grad = core.retain_grad

--- x where the condition holds, and other elsewhere. A bool x is itself the condition, as in lk.where.
---@usage x:where(condition, other)
---@param x lk.Tensor
---@param condition any
function core.tensor_methods.where(x, condition, ...)
  if not core.is_tensor(x) or x.dtype == "bool" or not (core.is_tensor(condition) or type(condition) == "table") then
    return ops.where(x, condition, ...)
  elseif type(condition) == "table" then
    local given = check.options("where", condition, { condition = check.tensor, other = check.anything })
    return ops.where(given.condition, x, given.other, ...)
  end
  return ops.where(condition, x, ...)
end

--- Sets whether a leaf gets a gradient, and returns it.
---@usage x:requires_grad_(required = true)
---@param required? boolean true if left out
---@return lk.Tensor
function Tensor:requires_grad_(required)
  check.argument("requires_grad_", "self (a method is called with a colon)", self, check.tensor)
  self.requires_grad = required == nil or required
  return self
end

--- Calls `hook` with this tensor's gradient in each backward. It may return another to use instead.
---@param hook fun(grad: lk.Tensor): lk.Tensor?
---@return { remove: fun() }
function Tensor:register_hook(hook)
  check.argument("register_hook", "the hook", hook, check.func)
  local function call(grad, creates_graph)
    return (creates_graph and scope.in_graph_backward or scope.in_backward)(hook, grad)
  end
  local remove, changes = core.add_hook(self, call), self.is_leaf and 1 or 0
  current.hook_changes = current.hook_changes + changes
  return {
    remove = function()
      current.hook_changes = current.hook_changes + changes
      remove()
    end,
  }
end

local CONVERSIONS = {
  --- x:to("float32").
  ---@usage x:float()
  float = "float32",
  --- x:to("float64").
  ---@usage x:double()
  double = "float64",
  --- x:to("float16").
  ---@usage x:half()
  half = "float16",
  --- x:to("bfloat16").
  ---@usage x:bfloat16()
  bfloat16 = "bfloat16",
  --- x:to("int64").
  ---@usage x:long()
  long = "int64",
  --- x:to("int32").
  ---@usage x:int()
  int = "int32",
  --- x:to("uint8").
  ---@usage x:byte()
  byte = "uint8",
  --- x:to("bool").
  ---@usage x:bool()
  bool = "bool",
  --- x:to("cpu").
  ---@usage x:cpu()
  cpu = "cpu",
  --- x:to("cuda").
  ---@usage x:cuda()
  cuda = "cuda",
}

for method, target in next, CONVERSIONS do
  core.tensor_methods[method] = function(self, ...)
    check.nothing(method, ...)
    return ops.to(self, target)
  end
end

--- x:to(other.dtype, other.device).
function core.tensor_methods.type_as(self, other)
  check.argument("type_as", "its argument", other, check.tensor)
  return ops.to(self, other.dtype, other.device)
end

--- Makes a method that calls an op with the shape of another tensor.
---@param name string
---@return fun(self: lk.Tensor, other: lk.Tensor): lk.Tensor
local function shaped_as(name)
  return function(self, other)
    return ops[name](self, check.argument(name .. "_as", "its argument", other, check.tensor).shape)
  end
end

--- x:view(other.shape).
---@usage x:view_as(other)
Tensor.view_as = shaped_as("view")
--- x:reshape(other.shape).
---@usage x:reshape_as(other)
Tensor.reshape_as = shaped_as("reshape")
--- x:expand(other.shape).
---@usage x:expand_as(other)
Tensor.expand_as = shaped_as("expand")

--- lk.tensor, with the dtype and device of x.
---@usage x:new_tensor(data, { dtype, device, requires_grad })
---@param data number|boolean|table|lk.Tensor
---@param options? { dtype?: string, device?: string, requires_grad?: boolean }
---@return lk.Tensor
function Tensor:new_tensor(data, options)
  check.argument("new_tensor", "self (a method is called with a colon)", self, check.tensor)
  local given = check.options("new_tensor", options,
    { dtype = check.string, device = check.string, requires_grad = check.boolean })
  return core.tensor(data,
    { dtype = given.dtype or self.dtype, device = given.device or self.device, requires_grad = given.requires_grad })
end

for alias, name in next, aliases do
  Tensor[alias], Tensor[alias .. "_"] = Tensor[name], Tensor[name .. "_"]
end

errors.export(Tensor)

local metatable = core.tensor_metatable
metatable.__add = Tensor.add
metatable.__sub = Tensor.sub
metatable.__mul = Tensor.mul
metatable.__div = Tensor.div
metatable.__idiv = Tensor.floor_divide
metatable.__mod = Tensor.remainder
metatable.__pow = Tensor.pow

---@param x lk.Tensor
function metatable.__unm(x)
  return ops.neg(x)
end

metatable.__band = Tensor.bitwise_and
metatable.__bor = Tensor.bitwise_or
metatable.__bxor = Tensor.bitwise_xor
metatable.__shl = Tensor.bitwise_left_shift
metatable.__shr = Tensor.bitwise_right_shift

---@param x lk.Tensor
function metatable.__bnot(x)
  return ops.bitwise_not(x)
end

--- Lua takes any result of `<` as a boolean, and a tensor would always be true.
---@param symbol string
---@param name string
local function comparison(symbol, name)
  return function(a, b)
    local result = Tensor[name](a, b)
    if result:numel() ~= 1 then
      errors.raise(symbol, "comparing gives shape [%s], but a Lua condition needs one element; use x:%s(y), with "
        .. ":any() or :all()", table.concat(result.shape, ", "), name)
    end
    return result:item()
  end
end

metatable.__lt = comparison("<", "lt")
metatable.__le = comparison("<=", "le")

---@param x lk.Tensor
function metatable.__tostring(x)
  return require("lockstep.format").tensor(x)
end

return Tensor
