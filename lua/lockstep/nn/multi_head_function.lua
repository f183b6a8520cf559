--- Defines the function behind PyTorch's MultiheadAttention, which some models call with weights of their own.
local attend = require("lockstep.nn.heads")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")

local NAME = "multi_head_attention_forward"

local SETTINGS = {
  { "query", check.tensor, required = true },
  { "key", check.tensor, required = true },
  { "value", check.tensor, required = true },
  { "embed_dim_to_check", check.positive_integer, required = true },
  { "num_heads", check.positive_integer, required = true },
  { "in_proj_weight", check.tensor },
  { "in_proj_bias", check.tensor },
  { "bias_k", check.tensor },
  { "bias_v", check.tensor },
  { "add_zero_attn", check.boolean },
  { "dropout_p", check.probability, default = 0 },
  { "out_proj_weight", check.tensor, required = true },
  { "out_proj_bias", check.tensor },
  { "training", check.boolean, default = true },
  { "key_padding_mask", check.tensor },
  { "need_weights", check.boolean, default = true },
  { "attn_mask", check.tensor },
  { "use_separate_proj_weight", check.boolean },
  { "q_proj_weight", check.tensor },
  { "k_proj_weight", check.tensor },
  { "v_proj_weight", check.tensor },
  { "static_k", check.tensor },
  { "static_v", check.tensor },
  { "average_attn_weights", check.boolean, default = true },
  { "is_causal", check.boolean },
}

local SEPARATE_WEIGHTS = { "q_proj_weight", "k_proj_weight", "v_proj_weight" }

---@class lk.functional
local F = {}

--- What nn.MultiheadAttention computes, on [length, batch, features]. It takes PyTorch's 25 arguments.
---@usage F.multi_head_attention_forward(query, key, value, embed_dim_to_check, num_heads, in_proj_weight, ...)
---@return lk.Tensor result, lk.Tensor? weights
function F.multi_head_attention_forward(...)
  local given = read_settings(NAME, SETTINGS, ...)
  given.embed_dim, given.dropout = given.embed_dim_to_check, given.dropout_p
  for _, key in ipairs(given.use_separate_proj_weight and SEPARATE_WEIGHTS or { "in_proj_weight" }) do
    check.argument(NAME, key, given[key], check.tensor)
  end
  given.in_proj_weight = not given.use_separate_proj_weight and given.in_proj_weight or nil
  if given.embed_dim % given.num_heads ~= 0 then
    errors.raise(NAME, "%d features do not divide into %d heads", given.embed_dim, given.num_heads)
  elseif (given.bias_k == nil) ~= (given.bias_v == nil) or given.bias_k and (given.static_k or given.static_v) then
    errors.raise(NAME, "give both bias_k and bias_v or neither, and neither with static_k or static_v")
  end
  local y, weights = attend(NAME, given, given, given.query, given.key, given.value)
  return ops.linear(y, given.out_proj_weight, given.out_proj_bias), weights
end

return errors.export(F)
