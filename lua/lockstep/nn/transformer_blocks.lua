--- Defines one layer of PyTorch's transformer encoder, and one of its decoder.
local Dropout = require("lockstep.nn.layers").Dropout
local LayerNorm = require("lockstep.nn.transformer").LayerNorm
local Linear = require("lockstep.nn.linear")
local Module = require("lockstep.nn.module")
local MultiheadAttention = require("lockstep.nn.multi_head_attention").MultiheadAttention
local check = require("lockstep.check")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")

local activation_kind = check.kind('"relu", "gelu", a function or a module', function(value)
  return value == "relu" or value == "gelu" or check.callable.accepts(value)
end)

local SETTINGS = {
  { "d_model", check.positive_integer, required = true },
  { "nhead", check.positive_integer, required = true },
  { "dim_feedforward", check.positive_integer, default = 2048 },
  { "dropout", check.probability, default = 0.1 },
  { "activation", activation_kind, default = "relu" },
  { "layer_norm_eps", check.non_negative, default = 1e-5 },
  { "batch_first", check.boolean, default = false },
  { "norm_first", check.boolean, default = false },
  { "bias", check.boolean, default = true },
  { "device", check.string },
  { "dtype", check.string },
}

--- Makes a block's layers, under PyTorch's names and in its order. Each attention and the feed-forward part is a
--- sublayer, with a norm and a dropout of its own.
---@param block lk.Module
---@param attentions string[]
---@param ... any the settings
local function init_block(block, attentions, ...)
  local given = read_settings(block.class_name, SETTINGS, ...)
  local shared = { bias = given.bias, device = given.device, dtype = given.dtype }
  for _, name in ipairs(attentions) do
    block[name] = MultiheadAttention(given.d_model, given.nhead, given.dropout,
      { bias = given.bias, batch_first = given.batch_first, device = given.device, dtype = given.dtype })
  end
  block.linear1 = Linear(given.d_model, given.dim_feedforward, shared)
  block.dropout = Dropout(given.dropout)
  block.linear2 = Linear(given.dim_feedforward, given.d_model, shared)
  block.norm_first = given.norm_first
  for i = 1, #attentions + 1 do
    block["norm" .. i] = LayerNorm(given.d_model, given.layer_norm_eps, shared)
  end
  for i = 1, #attentions + 1 do
    block["dropout" .. i] = Dropout(given.dropout)
  end
  block.activation = ops[given.activation] or given.activation
end

--- Adds a sublayer's result to x, and normalises before the sublayer or after the sum.
---@param block lk.Module
---@param number integer
---@param x lk.Tensor
---@param sublayer fun(x: lk.Tensor): lk.Tensor
---@return lk.Tensor
local function add_sublayer(block, number, x, sublayer)
  local norm, dropout = block["norm" .. number], block["dropout" .. number]
  if block.norm_first then
    return x + dropout((sublayer(norm(x))))
  end
  return norm(x + dropout((sublayer(x))))
end

---@param block lk.Module
---@param number integer
---@param x lk.Tensor
---@return lk.Tensor
local function add_feed_forward(block, number, x)
  return add_sublayer(block, number, x, function(h)
    return block.linear2(block.dropout(block.activation(block.linear1(h))))
  end)
end

--- Returns a sublayer that attends to `memory`, or else to its own input.
---@param attention lk.Module
---@param memory lk.Tensor?
---@param mask lk.Tensor?
---@param padding lk.Tensor?
---@param is_causal boolean?
---@return fun(x: lk.Tensor): lk.Tensor
local function attending(attention, memory, mask, padding, is_causal)
  return function(x)
    return attention(x, memory or x, memory or x,
      { attn_mask = mask, key_padding_mask = padding, is_causal = is_causal, need_weights = false })
  end
end

--- layer(src, { src_mask, src_key_padding_mask, is_causal }) is self-attention and then two linear layers.
---@usage nn.TransformerEncoderLayer(d_model, nhead, { dim_feedforward = 2048, dropout = 0.1, activation = "relu",
---  layer_norm_eps = 1e-5, batch_first, norm_first, bias = true, device, dtype })
---@class lk.TransformerEncoderLayer: lk.Module
---@overload fun(...: any): any
local EncoderLayer = Module:extend("TransformerEncoderLayer")

function EncoderLayer:init(...)
  init_block(self, { "self_attn" }, ...)
end

local ENCODER_CALL = {
  { "src", check.tensor, required = true },
  { "src_mask", check.tensor }, { "src_key_padding_mask", check.tensor }, { "is_causal", check.boolean },
}

---@param ... any src and the options, in order or by name in a last table
---@return lk.Tensor
function EncoderLayer:forward(...)
  local given = read_settings(self.class_name, ENCODER_CALL, ...)
  local x = add_sublayer(self, 1, given.src,
    attending(self.self_attn, nil, given.src_mask, given.src_key_padding_mask, given.is_causal))
  return add_feed_forward(self, 2, x)
end

--- layer(tgt, memory, { tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask, tgt_is_causal,
--- memory_is_causal }) also attends to the memory.
---@usage nn.TransformerDecoderLayer(d_model, nhead, { dim_feedforward = 2048, dropout = 0.1, activation = "relu",
---  layer_norm_eps = 1e-5, batch_first, norm_first, bias = true, device, dtype })
---@class lk.TransformerDecoderLayer: lk.Module
---@overload fun(...: any): any
local DecoderLayer = Module:extend("TransformerDecoderLayer")

function DecoderLayer:init(...)
  init_block(self, { "self_attn", "multihead_attn" }, ...)
end

--- A decoder takes these too, and passes them on to its layers.
DecoderLayer.call_settings = {
  { "tgt", check.tensor, required = true },
  { "memory", check.tensor, required = true },
  { "tgt_mask", check.tensor },
  { "memory_mask", check.tensor },
  { "tgt_key_padding_mask", check.tensor },
  { "memory_key_padding_mask", check.tensor },
  { "tgt_is_causal", check.boolean },
  { "memory_is_causal", check.boolean },
}

---@param ... any tgt, memory and the options, in order or by name in a last table
---@return lk.Tensor
function DecoderLayer:forward(...)
  local given = read_settings(self.class_name, DecoderLayer.call_settings, ...)
  local x = add_sublayer(self, 1, given.tgt,
    attending(self.self_attn, nil, given.tgt_mask, given.tgt_key_padding_mask, given.tgt_is_causal))
  x = add_sublayer(self, 2, x, attending(self.multihead_attn, given.memory, given.memory_mask,
    given.memory_key_padding_mask, given.memory_is_causal))
  return add_feed_forward(self, 3, x)
end

---@class lk.Layers
local layers = {}
layers.TransformerEncoderLayer, layers.TransformerDecoderLayer = EncoderLayer, DecoderLayer

return layers
