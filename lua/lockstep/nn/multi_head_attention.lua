--- Defines nn.MultiheadAttention. heads.lua has its arithmetic.
local Linear = require("lockstep.nn.linear")
local Module = require("lockstep.nn.module")
local attend = require("lockstep.nn.heads")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local init = require("lockstep.nn.initialisers")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local registry = require("lockstep.nn.registry")

local NAME = "MultiheadAttention"

--- attention(query, key, value, { key_padding_mask, need_weights = true, attn_mask, average_attn_weights = true,
--- is_causal }) gives the result and the weights. A bool mask is true where a query may not look.
---@usage nn.MultiheadAttention(embed_dim, num_heads, { dropout = 0, bias = true, add_bias_kv, add_zero_attn, kdim,
---  vdim, batch_first, device, dtype })
---@class lk.MultiheadAttention: lk.Module, lk.HeadWeights
---@overload fun(...: any): any
local MultiheadAttention = Module:extend(NAME)

local SETTINGS = {
  { "embed_dim", check.positive_integer, required = true },
  { "num_heads", check.positive_integer, required = true },
  { "dropout", check.probability, default = 0 },
  { "bias", check.boolean, default = true },
  { "add_bias_kv", check.boolean, default = false },
  { "add_zero_attn", check.boolean, default = false },
  { "kdim", check.positive_integer },
  { "vdim", check.positive_integer },
  { "batch_first", check.boolean, default = false },
  { "device", check.string },
  { "dtype", check.string },
}

function MultiheadAttention:init(...)
  local given = read_settings(NAME, SETTINGS, ...)
  local width, heads = math.tointeger(given.embed_dim), math.tointeger(given.num_heads)
  if width % heads ~= 0 then
    errors.raise(NAME, "%d features do not divide into %d heads", width, heads)
  end
  self.embed_dim, self.num_heads, self.head_dim = width, heads, width // heads
  self.kdim, self.vdim = math.tointeger(given.kdim or width), math.tointeger(given.vdim or width)
  self.dropout, self.add_zero_attn, self.batch_first = given.dropout, given.add_zero_attn, given.batch_first
  local function parameter(fill, ...)
    return registry.parameter(fill(ops.empty({ ... }, { dtype = given.dtype, device = given.device })))
  end
  if self.kdim == width and self.vdim == width then
    self.in_proj_weight = parameter(init.xavier_uniform_, 3 * width, width)
  else
    self.q_proj_weight = parameter(init.xavier_uniform_, width, width)
    self.k_proj_weight = parameter(init.xavier_uniform_, width, self.kdim)
    self.v_proj_weight = parameter(init.xavier_uniform_, width, self.vdim)
  end
  self.in_proj_bias = given.bias and parameter(init.zeros_, 3 * width) or nil
  if given.add_bias_kv then
    self.bias_k = parameter(init.xavier_normal_, 1, 1, width)
    self.bias_v = parameter(init.xavier_normal_, 1, 1, width)
  end
  self.out_proj = Linear(width, width, { bias = given.bias, dtype = given.dtype, device = given.device })
  if given.bias then
    init.zeros_(self.out_proj.bias)
  end
end

local CALL = {
  { "query", check.tensor, required = true },
  { "key", check.tensor, required = true },
  { "value", check.tensor, required = true },
  { "key_padding_mask", check.tensor },
  { "need_weights", check.boolean, default = true },
  { "attn_mask", check.tensor },
  { "average_attn_weights", check.boolean, default = true },
  { "is_causal", check.boolean },
}

---@param ... any query, key, value and the options, in order or by name in a last table
---@return lk.Tensor result, lk.Tensor? weights
function MultiheadAttention:forward(...)
  local given = read_settings(NAME, CALL, ...)
  local y, weights = attend(NAME, self, given, given.query, given.key, given.value)
  return self.out_proj(y), weights
end

---@return string
function MultiheadAttention:extra_repr()
  return ("%d, %d%s%s"):format(self.embed_dim, self.num_heads,
    self.dropout > 0 and ", dropout = " .. self.dropout or "", self.batch_first and ", batch_first = true" or "")
end

---@class lk.Layers
local layers = {}
layers.MultiheadAttention = MultiheadAttention

return layers
