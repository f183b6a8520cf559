-- GPT-2's architecture, with Hugging Face's names for its settings and its weights.
local lk = require("lockstep")
local nn, F = lk.nn, lk.nn.functional

local DEVIATION = 0.02
local ALIGNMENT = 64 -- logits
local GELU = { none = nn.GELU(), tanh = nn.GELU("tanh") }

---@param inputs integer
---@param outputs integer
---@param deviation number
---@return lk.Module
local function linear(inputs, outputs, deviation)
  local layer = nn.Linear(inputs, outputs)
  nn.init.normal_(layer.weight, 0, deviation)
  nn.init.zeros_(layer.bias)
  return layer
end

--- A layer that adds to the residual stream starts smaller, the more of them there are.
---@param inputs integer
---@param config table
---@return lk.Module
local function projection(inputs, config)
  return linear(inputs, config.n_embd, DEVIATION / math.sqrt(2 * config.n_layer))
end

local Attention = nn.Module:extend("Attention")

function Attention:init(config)
  self.heads, self.dropout_p = config.n_head, config.attn_pdrop
  self.c_attn = linear(config.n_embd, 3 * config.n_embd, DEVIATION)
  self.c_proj = projection(config.n_embd, config)
end

function Attention:forward(x)
  local options = { is_causal = true, dropout_p = self.training and self.dropout_p or 0 }
  return self.c_proj(F.self_attention(self.c_attn(x), self.heads, options))
end

local MLP = nn.Module:extend("MLP")

function MLP:init(config)
  self.approximate = config.activation_function == "gelu" and "none" or "tanh"
  self.c_fc = linear(config.n_embd, config.n_inner, DEVIATION)
  self.c_proj = projection(config.n_inner, config)
end

function MLP:forward(x)
  return nn.utils.chain(x, self.c_fc, GELU[self.approximate], self.c_proj)
end

local Block = nn.Module:extend("Block")

function Block:init(config)
  self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.attn = Attention(config)
  self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.mlp = MLP(config)
  self.drop = nn.Dropout(config.resid_pdrop)
end

--- Adds `x` to the residual stream, if there is one yet, and normalises the sum, in one pass. Under autocast the
--- result is written as the next product will read it.
---@param norm lk.Module
---@param x lk.Tensor
---@param residual lk.Tensor?
---@return lk.Tensor normalised, lk.Tensor residual
local function add_and_normalise(norm, x, residual)
  local narrows = lk.is_autocast_enabled() and x.dtype ~= "float64"
  local y, sum = norm(x, { residual = residual, dtype = narrows and "bfloat16" or nil })
  return y, sum or x
end

--- What a block adds to the residual stream is left for the next norm to add.
function Block:forward(x, residual)
  x, residual = add_and_normalise(self.ln_1, x, residual)
  x, residual = add_and_normalise(self.ln_2, self.drop(self.attn(x)), residual)
  return self.drop(self.mlp(x)), residual
end

---@class GPT: lk.Module
---@overload fun(...: any): any
local GPT = nn.Module:extend("GPT")

local DEFAULTS = {
  vocab_size = 50257,
  n_positions = 1024,
  n_embd = 768,
  n_layer = 12,
  n_head = 12,
  activation_function = "gelu_new",
  layer_norm_epsilon = 1e-5,
  embd_pdrop = 0.1,
  attn_pdrop = 0.1,
  resid_pdrop = 0.1,
}

--- The settings that the model reads: those given, and GPT-2's for the rest.
---@param given table
---@return table
function GPT.config(given)
  local config = {}
  for name, default in pairs(DEFAULTS) do
    config[name] = given[name] or default
  end
  config.n_inner = given.n_inner or (4 * config.n_embd)
  if config.n_embd % config.n_head ~= 0 then
    error(("a width of %d does not divide among %d heads"):format(config.n_embd, config.n_head), 0)
  end
  return config
end

---@param config table from GPT.config
function GPT:init(config)
  self.settings = config
  self.wte = nn.Embedding(config.vocab_size, config.n_embd)
  self.wpe = nn.Embedding(config.n_positions, config.n_embd)
  nn.init.normal_(self.wte.weight, 0, DEVIATION)
  nn.init.normal_(self.wpe.weight, 0, DEVIATION)
  self.drop = nn.Dropout(config.embd_pdrop)
  self.h = {}
  for i = 1, config.n_layer do
    self.h[i] = Block(config)
  end
  self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
end

--- Tensor cores are several times slower on rows that are not aligned, as GPT-2's 50,257 logits would be. So a
--- caller that only takes their softmax can ask for some more, which are -inf and change nothing.
---@param x lk.Tensor
---@param weight lk.Tensor
---@return lk.Tensor
local function padded_logits(x, weight)
  local padding = { 0, - #weight % ALIGNMENT }
  if padding[2] == 0 then
    return F.linear(x, weight)
  end
  local bias = F.pad(lk.zeros({ #weight }, { dtype = weight.dtype, device = weight.device }), padding,
    { value = -math.huge })
  return F.linear(x, F.pad(weight, { 0, 0, table.unpack(padding) }), bias)
end

---@param ids lk.Tensor [batch, length]
---@param only_last? boolean
---@param padded? boolean whether there may be more logits than tokens
---@return lk.Tensor logits of each next token, [batch, length, vocab_size], or of the last, [batch, vocab_size]
function GPT:forward(ids, only_last, padded)
  local x, residual = self.drop(self.wte(ids) + self.wpe(lk.arange(0, ids:size(2), { device = ids.device }))), nil
  for _, block in ipairs(self.h) do
    x, residual = block(x, residual)
  end
  x = add_and_normalise(self.ln_f, x, residual)
  local output_layer = padded and padded_logits or F.linear
  return output_layer(only_last and x:select(2, -1) or x, self.wte.weight) -- tied to the embedding
end

return GPT
