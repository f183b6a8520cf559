--- Defines PyTorch's transformer, and its encoder and decoder, which stack the layers of transformer_blocks.lua.
local LayerNorm = require("lockstep.nn.transformer").LayerNorm
local Module = require("lockstep.nn.module")
local ModuleList = require("lockstep.nn.containers").ModuleList
local blocks = require("lockstep.nn.transformer_blocks")
local check = require("lockstep.check")
local init = require("lockstep.nn.initialisers")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local registry = require("lockstep.nn.registry")

local module_kind = check.kind("a module", registry.is_module)
local depth_kind = check.range("an integer from 0 to 10000", 0, 10000, true)
local num_layers, norm = { "num_layers", depth_kind, required = true }, { "norm", module_kind }
local device, dtype = { "device", check.string }, { "dtype", check.string }

---@param stack lk.Module
---@param layer lk.Module
---@param given table<string, any>
local function init_stack(stack, layer, given)
  stack.layers = ModuleList()
  for _ = 1, given.num_layers do
    stack.layers:append(layer:clone())
  end
  stack.num_layers, stack.norm = #stack.layers, given.norm
end

---@param stack lk.Module
---@param x lk.Tensor
---@param ... any what each layer gets after x
---@return lk.Tensor
local function run_stack(stack, x, ...)
  for _, layer in ipairs(stack.layers) do
    x = layer(x, ...)
  end
  return stack.norm and stack.norm(x) or x
end

--- encoder(src, { mask, src_key_padding_mask, is_causal }) runs copies of a layer in turn, and then any norm.
---@usage nn.TransformerEncoder(encoder_layer, num_layers, { norm, enable_nested_tensor, mask_check })
---@class lk.TransformerEncoder: lk.Module
---@overload fun(...: any): any
local Encoder = Module:extend("TransformerEncoder")

--- The last two choose between PyTorch's ways to evaluate, and change nothing here.
local ENCODER = {
  { "encoder_layer", module_kind, required = true },
  num_layers,
  norm,
  { "enable_nested_tensor", check.boolean },
  { "mask_check", check.boolean },
}

function Encoder:init(...)
  local given = read_settings("TransformerEncoder", ENCODER, ...)
  init_stack(self, given.encoder_layer, given)
end

local ENCODER_CALL = {
  { "src", check.tensor, required = true },
  { "mask", check.tensor }, { "src_key_padding_mask", check.tensor }, { "is_causal", check.boolean },
}

---@param ... any src and the options, in order or by name in a last table
---@return lk.Tensor
function Encoder:forward(...)
  local given = read_settings("TransformerEncoder", ENCODER_CALL, ...)
  return run_stack(self, given.src,
    { src_mask = given.mask, src_key_padding_mask = given.src_key_padding_mask, is_causal = given.is_causal })
end

--- decoder(tgt, memory, options) runs copies of a layer in turn with those options, and then any norm.
---@usage nn.TransformerDecoder(decoder_layer, num_layers, { norm })
---@class lk.TransformerDecoder: lk.Module
---@overload fun(...: any): any
local Decoder = Module:extend("TransformerDecoder")

local DECODER = { { "decoder_layer", module_kind, required = true }, num_layers, norm }

function Decoder:init(...)
  local given = read_settings("TransformerDecoder", DECODER, ...)
  init_stack(self, given.decoder_layer, given)
end

---@param ... any tgt, memory and the options, in order or by name in a last table
---@return lk.Tensor
function Decoder:forward(...)
  local given = read_settings("TransformerDecoder", blocks.TransformerDecoderLayer.call_settings, ...)
  local tgt, memory = given.tgt, given.memory
  given.tgt, given.memory = nil, nil
  return run_stack(self, tgt, memory, given)
end

--- model(src, tgt, options) encodes src and decodes tgt. A call takes the options of a decoder's layer, and src_mask,
--- src_key_padding_mask and src_is_causal.
---@usage nn.Transformer(d_model = 512, nhead = 8, num_encoder_layers = 6, num_decoder_layers = 6, {
---  dim_feedforward = 2048, dropout = 0.1, activation = "relu", custom_encoder, custom_decoder, layer_norm_eps = 1e-5,
---  batch_first, norm_first, bias = true, device, dtype })
---@class lk.Transformer: lk.Module
---@overload fun(...: any): any
local Transformer = Module:extend("Transformer")

--- The layers check their own settings, and have the defaults.
local TRANSFORMER = {
  { "d_model", check.positive_integer, default = 512 },
  { "nhead", check.positive_integer, default = 8 },
  { "num_encoder_layers", depth_kind, default = 6 },
  { "num_decoder_layers", depth_kind, default = 6 },
  { "dim_feedforward", check.anything },
  { "dropout", check.anything },
  { "activation", check.anything },
  { "custom_encoder", module_kind },
  { "custom_decoder", module_kind },
  { "layer_norm_eps", check.anything },
  { "batch_first", check.boolean, default = false },
  { "norm_first", check.anything },
  { "bias", check.anything },
  device,
  dtype,
}

function Transformer:init(...)
  local given = read_settings("Transformer", TRANSFORMER, ...)
  local function stack(Stack, Layer, depth)
    local layer = Layer(given.d_model, given.nhead, given.dim_feedforward, given.dropout, given.activation,
      given.layer_norm_eps, given.batch_first, given.norm_first, given.bias, given.device, given.dtype)
    local shared = { bias = given.bias, device = given.device, dtype = given.dtype }
    return Stack(layer, depth, LayerNorm(given.d_model, given.layer_norm_eps, shared))
  end
  self.encoder = given.custom_encoder or stack(Encoder, blocks.TransformerEncoderLayer, given.num_encoder_layers)
  self.decoder = given.custom_decoder or stack(Decoder, blocks.TransformerDecoderLayer, given.num_decoder_layers)
  self.d_model, self.nhead, self.batch_first = given.d_model, given.nhead, given.batch_first
  for _, parameter in ipairs(self:parameters()) do
    if parameter:dim() > 1 then
      init.xavier_uniform_(parameter)
    end
  end
end

local TRANSFORMER_CALL = {
  { "src", check.tensor, required = true },
  { "tgt", check.tensor, required = true },
  { "src_mask", check.tensor },
  { "tgt_mask", check.tensor },
  { "memory_mask", check.tensor },
  { "src_key_padding_mask", check.tensor },
  { "tgt_key_padding_mask", check.tensor },
  { "memory_key_padding_mask", check.tensor },
  { "src_is_causal", check.boolean },
  { "tgt_is_causal", check.boolean },
  { "memory_is_causal", check.boolean },
}

---@param ... any src, tgt and the options, in order or by name in a last table
---@return lk.Tensor
function Transformer:forward(...)
  local given = read_settings("Transformer", TRANSFORMER_CALL, ...)
  local tgt = given.tgt
  local memory = self.encoder(given.src,
    { mask = given.src_mask, src_key_padding_mask = given.src_key_padding_mask, is_causal = given.src_is_causal })
  given.src, given.tgt, given.src_mask, given.src_key_padding_mask, given.src_is_causal = nil, nil, nil, nil, nil
  return self.decoder(tgt, memory, given)
end

--- A causal mask to add to the scores: minus infinity above the diagonal, and 0 elsewhere.
---@usage nn.Transformer.generate_square_subsequent_mask(sz, { device, dtype })
---@return lk.Tensor
function Transformer.generate_square_subsequent_mask(...)
  local name, is_method = "generate_square_subsequent_mask", registry.is_module((...)) or rawequal((...), Transformer)
  local first = is_method and 2 or 1
  local given = read_settings(name, { { "sz", check.count, required = true }, device, dtype }, select(first, ...))
  return ops.full({ given.sz, given.sz }, -math.huge, { dtype = given.dtype, device = given.device }):triu(1)
end

---@class lk.Layers
local layers = {}
layers.Transformer, layers.TransformerEncoder, layers.TransformerDecoder = Transformer, Encoder, Decoder

return layers
