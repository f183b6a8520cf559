--- Completes the tensor class: ops as methods, operators, and the few methods written in Lua.
local check = require("lockstep.check")
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local scope = require("lockstep.scope")

---@class lk.Tensor
local Tensor = core.tensor_methods

for _, op in ipairs(core.ops) do
  if not op.functional and (op.signature:find("^tensor ") or op.signature:find("^operand ")) then
    Tensor[op.name] = op.strict_call or op.call
  end
end

Tensor.backward = core.backward
Tensor.retain_grad = core.retain_grad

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
  local function without_grad(grad)
    return scope.in_backward(hook, grad)
  end
  local remove, changes = core.add_hook(self, without_grad), self.is_leaf and 1 or 0
  current.hook_changes = current.hook_changes + changes
  return {
    remove = function()
      current.hook_changes = current.hook_changes + changes
      remove()
    end,
  }
end

local CONVERSIONS = {
  float = "float32",
  double = "float64",
  half = "float16",
  bfloat16 = "bfloat16",
  long = "int64",
  int = "int32",
  byte = "uint8",
  bool = "bool",
  cpu = "cpu",
  cuda = "cuda",
}

for method, target in next, CONVERSIONS do
  core.tensor_methods[method] = function(self, ...)
    check.nothing(method, ...)
    return ops.to(self, target)
  end
end

function core.tensor_methods.type_as(self, other)
  check.argument("type_as", "its argument", other, check.tensor)
  return ops.to(self, other.dtype, other.device)
end

for _, name in ipairs({ "view", "reshape", "expand" }) do
  core.tensor_methods[name .. "_as"] = function(self, other)
    return ops[name](self, check.argument(name .. "_as", "its argument", other, check.tensor).shape)
  end
end

--- matmul, for exactly that many dimensions.
for method, dims in next, { dot = 1, mm = 2, bmm = 3 } do
  core.tensor_methods[method] = function(self, other)
    local product = ops.matmul(self, other)
    if self:dim() ~= dims or other:dim() ~= dims or dims == 3 and #self ~= #other then
      errors.raise(method, "expected %d dimensions and no broadcasting, got shapes [%s] and [%s]; use matmul", dims,
        table.concat(self.shape, ", "), table.concat(other.shape, ", "))
    end
    return product
  end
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

--- On integers PyTorch's operators work bit by bit, which the logical ops would get wrong.
---@param symbol string
---@param mask any
---@return lk.Tensor
local function check_mask(symbol, mask)
  if not core.is_tensor(mask) or mask.dtype ~= "bool" then
    errors.raise(symbol, "expected a bool tensor, got %s%s",
      core.is_tensor(mask) and mask.dtype or errors.describe(mask),
      type(mask) == "boolean" and "; " .. errors.EQUALITY or "")
  end
  return mask
end

function metatable.__bnot(mask)
  return ops.logical_not(check_mask("~", mask))
end

for event, operator in next, { __band = { "&", "and" }, __bor = { "|", "or" }, __bxor = { "~", "xor" } } do
  local symbol, combine = operator[1], ops["logical_" .. operator[2]]
  metatable[event] = function(a, b)
    return combine(check_mask(symbol, a), check_mask(symbol, b))
  end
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
