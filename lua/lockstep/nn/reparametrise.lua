--- Defines weight_norm and spectral_norm, which compute a module's weight from other tensors. PyTorch has each twice,
--- in nn.utils and in nn.utils.parametrizations, and the two keep those tensors under different names.
local Module = require("lockstep.nn.module")
local ModuleDict = require("lockstep.nn.containers").ModuleDict
local check = require("lockstep.check")
local computed_fields = require("lockstep.nn.computed_fields")
local errors = require("lockstep.errors")
local hooks = require("lockstep.nn.hooks")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local registry = require("lockstep.nn.registry")
local running_statistics = require("lockstep.nn.running_statistics")
local scope = require("lockstep.scope")

local module_kind = check.kind("a module", registry.is_module)
local name_setting = { "name", check.string, default = "weight" }

local dim_kind = check.kind("a dimension, counted from 1, or false", function(value)
  return value == false or check.integer.accepts(value) and value ~= 0
end)

--- Returns the parameter that is about to be replaced.
---@param kind string
---@param module any
---@param given table<string, any>
---@return lk.Tensor
local function find_weight(kind, module, given)
  local field = computed_fields.get(check.argument(kind, "its first argument", module, module_kind), given.name)
  local weight = rawget(module, given.name)
  if field then
    errors.raise(kind, "%s already has %s", given.name, field.kind)
  elseif not registry.is_parameter(weight) then
    errors.raise(kind, "this %s has no parameter called '%s'", module.class_name, given.name)
  elseif given.dim and math.abs(given.dim) > weight:dim() then
    errors.raise(kind, "dim is %d, but %s has shape [%s]", given.dim, given.name, table.concat(weight.shape, ", "))
  end
  return weight
end

--- Adds the module that holds a parametrization's tensors, and has `compute` give the field from it.
---@param kind string
---@param module lk.Module
---@param name string
---@param compute fun(holder: lk.Module): lk.Tensor
---@return lk.Module holder
local function parametrise(kind, module, name, compute)
  module.parametrizations = module.parametrizations or ModuleDict()
  module.parametrizations[name] = Module()
  computed_fields.set(module, name, {
    kind = kind,
    compute = function(self)
      return compute(self.parametrizations[name])
    end,
    dismantle = function(self)
      self.parametrizations[name] = nil
      self.parametrizations = #self.parametrizations > 0 and self.parametrizations or nil
    end,
  })
  return module.parametrizations[name]
end

--- Returns the norm of each slice along `dim`. As in PyTorch, -1 stands for one norm of the whole.
---@param v lk.Tensor
---@param dim integer|false
---@return lk.Tensor
local function slice_norms(v, dim)
  if not dim or dim == -1 then
    return v:norm()
  end
  local others = {}
  for other = 1, v:dim() do
    others[#others + 1] = other ~= dim and other ~= v:dim() + 1 + dim and other or nil
  end
  return others[1] and v:norm(2, others, true) or v:abs()
end

---@param g lk.Tensor
---@param v lk.Tensor
---@param dim integer|false
---@return lk.Tensor
local function with_lengths(g, v, dim)
  local wide = v:element_size() == 2 and v:to("float32") or v
  return (wide * (g / slice_norms(wide, dim))):to(v.dtype)
end

---@param module any
---@return string name, lk.Tensor g, lk.Tensor v, integer|false dim
local function read_weight_norm(module, ...)
  local given = read_settings("weight_norm", { name_setting, { "dim", dim_kind, default = 1 } }, ...)
  local v = find_weight("weight_norm", module, given)
  local lengths = slice_norms(v:detach(), given.dim):to(v.dtype)
  return given.name, registry.parameter(lengths, { requires_grad = v.requires_grad }), v, given.dim
end

---@class lk.nn.utils
local utils = { parametrizations = {} }

--- Computes a weight from its lengths `weight_g`, one for each position along dim, and its directions `weight_v`. With
--- false as dim there is one length. Returns the module.
---@usage nn.utils.weight_norm(module, name = "weight", dim = 1)
---@param module lk.Module
---@return lk.Module
function utils.weight_norm(module, ...)
  local name, g, v, dim = read_weight_norm(module, ...)
  local g_name, v_name = name .. "_g", name .. "_v"
  computed_fields.set(module, name, {
    kind = "weight_norm",
    compute = function(self)
      return with_lengths(self[g_name], self[v_name], dim)
    end,
    dismantle = function(self)
      self[g_name], self[v_name] = nil, nil
    end,
  })
  module[g_name] = g
  module[v_name] = v
  return module
end

--- nn.utils.weight_norm, under the names `parametrizations.weight.original0` and `original1`.
---@usage nn.utils.parametrizations.weight_norm(module, name = "weight", dim = 1)
---@param module lk.Module
---@return lk.Module
function utils.parametrizations.weight_norm(module, ...)
  local name, g, v, dim = read_weight_norm(module, ...)
  local holder = parametrise("weight_norm", module, name, function(self)
    return with_lengths(self.original0, self.original1, dim)
  end)
  holder.original0 = g
  holder.original1 = v
  return module
end

local SPECTRAL = {
  name_setting,
  { "n_power_iterations", check.range("an integer from 1 to 1000", 1, 1000, true), default = 1 },
  { "eps", check.non_negative, default = 1e-12 },
  { "dim", dim_kind },
}

--- A transposed convolution has its outputs along the second dimension of its weight.
---@param module any
---@return table<string, any> settings, lk.Tensor weight
local function read_spectral_norm(module, ...)
  local given = read_settings("spectral_norm", SPECTRAL, ...)
  local class = registry.is_module(module) and getmetatable(module)
  while class and not given.dim do
    given.dim, class = class.class_name:find("^ConvTranspose") and 2, rawget(class, "super")
  end
  given.dim = given.dim or 1
  return given, find_weight("spectral_norm", module, given)
end

---@param weight lk.Tensor
---@param dim integer
---@return lk.Tensor
local function as_matrix(weight, dim)
  return ops.movedim(weight, dim, 1):reshape({ weight:size(dim), -1 })
end

---@param matrix lk.Tensor
---@param dim integer
---@param eps number
---@return lk.Tensor
local function random_direction(matrix, dim, eps)
  return ops.normalize(ops.randn({ matrix:size(dim) }, { dtype = matrix.dtype, device = matrix.device }), 2, 1, eps)
end

--- Moves u and v toward the matrix's first singular vectors, starting with v. They follow from the weights, which the
--- ranks share, so the first rank's serve for all when some have run forward more often.
---@param matrix lk.Tensor
---@param u lk.Tensor
---@param v lk.Tensor
---@param iterations integer
---@param eps number
local function iterate(matrix, u, v, iterations, eps)
  running_statistics[u], running_statistics[v] = true, true
  for _ = 1, iterations do
    v:copy_(ops.normalize(u:matmul(matrix), 2, 1, eps))
    u:copy_(ops.normalize(matrix:matmul(v), 2, 1, eps))
  end
end

--- The vectors are copied, since another forward may change them before this one's backward.
---@param weight lk.Tensor
---@param u lk.Tensor
---@param v lk.Tensor
---@param dim integer
---@return lk.Tensor
local function divide_by_norm(weight, u, v, dim)
  return weight / u:clone():matmul(as_matrix(weight, dim):matmul(v:clone()))
end

--- The weights of each module that nn.utils.spectral_norm has not yet normalised. Until a first forward PyTorch's is
--- `weight_orig` itself, and scripts rely on that when they initialise a finished model.
---@type table<lk.Module, table<string, true>>
local awaiting_forward = setmetatable({}, { __mode = "k" })

--- Computes a weight as `weight_orig` divided by its largest singular value. Each forward in training improves the
--- estimate, which the buffers `weight_u` and `weight_v` hold. Returns the module.
---@usage nn.utils.spectral_norm(module, name = "weight", n_power_iterations = 1, eps = 1e-12, dim)
---@param module lk.Module
---@return lk.Module
function utils.spectral_norm(module, ...)
  local given, weight = read_spectral_norm(module, ...)
  local original, u_name, v_name = given.name .. "_orig", given.name .. "_u", given.name .. "_v"
  local matrix = as_matrix(weight:detach(), given.dim)
  awaiting_forward[module] = awaiting_forward[module] or {}
  awaiting_forward[module][given.name] = true
  local function before_forward(self)
    awaiting_forward[self] = nil
    if self.training then
      scope.autocast(false, iterate, as_matrix(self[original]:detach(), given.dim), self[u_name], self[v_name],
        given.n_power_iterations, given.eps)
    end
  end
  computed_fields.set(module, given.name, {
    kind = "spectral_norm",
    compute = function(self)
      if awaiting_forward[self] and awaiting_forward[self][given.name] then
        return self[original]
      end
      return scope.autocast(false, divide_by_norm, self[original], self[u_name], self[v_name], given.dim)
    end,
    dismantle = function(self)
      self[original], self[u_name], self[v_name] = nil, nil, nil
      hooks.remove(self, "before", before_forward)
    end,
  })
  module[original] = weight
  module:register_buffer(u_name, random_direction(matrix, 1, given.eps))
  module:register_buffer(v_name, random_direction(matrix, 2, given.eps))
  hooks.add(module, "before", before_forward)
  return module
end

---@class lk.SpectralNorm: lk.Module
---@overload fun(...: any): any
local SpectralNorm = Module:extend("SpectralNorm")

local FIRST_ITERATIONS = 15

---@param weight lk.Tensor
---@param given table<string, any>
function SpectralNorm:init(weight, given)
  self.dim, self.n_power_iterations, self.eps = given.dim, given.n_power_iterations, given.eps
  if weight:dim() > 1 then
    local matrix = as_matrix(weight:detach(), self.dim)
    self:register_buffer("_u", random_direction(matrix, 1, self.eps))
    self:register_buffer("_v", random_direction(matrix, 2, self.eps))
    scope.autocast(false, iterate, matrix:t(), self._v, self._u, FIRST_ITERATIONS, self.eps)
  end
end

--- This form starts each iteration with u, so it works on the transposed matrix.
---@param weight lk.Tensor
---@return lk.Tensor
function SpectralNorm:forward(weight)
  if weight:dim() == 1 then
    return ops.normalize(weight, 2, 1, self.eps)
  elseif self.training then
    iterate(as_matrix(weight:detach(), self.dim):t(), self._v, self._u, self.n_power_iterations, self.eps)
  end
  return divide_by_norm(weight, self._u, self._v, self.dim)
end

--- nn.utils.spectral_norm, with the weight in `parametrizations.weight.original`. It starts from a good estimate, and
--- improves it whenever the weight is read in training.
---@usage nn.utils.parametrizations.spectral_norm(module, name = "weight", n_power_iterations = 1, eps = 1e-12, dim)
---@param module lk.Module
---@return lk.Module
function utils.parametrizations.spectral_norm(module, ...)
  local given, weight = read_spectral_norm(module, ...)
  local norm = SpectralNorm(weight, given):train(module.training)
  local holder = parametrise("spectral_norm", module, given.name, function(self)
    return scope.autocast(false, self[1], self.original)
  end)
  holder.original = weight
  holder[1] = norm
  return module
end

---@param kind string
---@param module any
---@return lk.Module
local function remove(kind, module, ...)
  local caller = "remove_" .. kind
  local name = read_settings(caller, { name_setting }, ...).name
  local field = computed_fields.get(check.argument(caller, "its first argument", module, module_kind), name)
  if not field or field.kind ~= kind then
    errors.raise(caller, "%s of this %s has no %s", name, module.class_name, kind)
  end
  ---@cast field -nil
  if awaiting_forward[module] then
    awaiting_forward[module][name] = nil
  end
  local weight = scope.enable_grad(field.compute, module)
  field.dismantle(module)
  computed_fields.set(module, name, nil)
  module[name] = registry.parameter(weight, { requires_grad = weight.requires_grad })
  return module
end

--- Makes the weight a plain parameter again, with the value that either form of weight_norm gives. Returns the module.
---@usage nn.utils.remove_weight_norm(module, name = "weight")
---@param module lk.Module
---@return lk.Module
function utils.remove_weight_norm(module, ...)
  return remove("weight_norm", module, ...)
end

--- The same for spectral_norm.
---@usage nn.utils.remove_spectral_norm(module, name = "weight")
---@param module lk.Module
---@return lk.Module
function utils.remove_spectral_norm(module, ...)
  return remove("spectral_norm", module, ...)
end

errors.export(utils.parametrizations)

return errors.export(utils)
