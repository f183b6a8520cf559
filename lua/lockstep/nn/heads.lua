--- Computes multi-head attention up to its last projection, for nn.MultiheadAttention and its function. Tensors have
--- shape [batch, length, features] here, and [batch, heads, length, width] once they are split.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")

--- These have the names of the fields of nn.MultiheadAttention.
---@class lk.HeadWeights
---@field embed_dim integer
---@field num_heads integer
---@field batch_first? boolean
---@field in_proj_weight? lk.Tensor or else the next three
---@field q_proj_weight? lk.Tensor
---@field k_proj_weight? lk.Tensor
---@field v_proj_weight? lk.Tensor
---@field in_proj_bias? lk.Tensor
---@field bias_k? lk.Tensor
---@field bias_v? lk.Tensor
---@field add_zero_attn? boolean
---@field dropout number
---@field training boolean

---@class lk.HeadCall
---@field key_padding_mask? lk.Tensor
---@field attn_mask? lk.Tensor
---@field need_weights boolean
---@field average_attn_weights boolean
---@field is_causal? boolean
---@field static_k? lk.Tensor
---@field static_v? lk.Tensor

---@param x lk.Tensor
---@return string
local function shape_of(x)
  return ("[%s]"):format(table.concat(x.shape, ", "))
end

--- Checks the query, the key and the value, and returns them with the batch first.
---@param name string
---@param layer lk.HeadWeights
---@param inputs lk.Tensor[]
---@return lk.Tensor[]
local function arrange(name, layer, inputs)
  local arranged, fits = {}, true
  for i, what in ipairs({ "query", "key", "value" }) do
    local x = check.argument(name, what, inputs[i], check.tensor)
    fits = fits and (x:dim() == 2 or x:dim() == 3) and x:dim() == inputs[1]:dim()
    arranged[i] = fits and (x:dim() == 2 and x:unsqueeze(1) or layer.batch_first and x or x:transpose(1, 2)) or x
  end
  local query, key, value = table.unpack(arranged)
  if not (fits and query:size(3) == layer.embed_dim and #key == #query and #value == #query
      and key:size(2) == value:size(2)) then
    errors.raise(name, "expected a query of shape [%s, %d], and a key and a value with that batch and one length, got "
      .. "%s, %s and %s", layer.batch_first and "batch, length" or "length, batch", layer.embed_dim,
      shape_of(inputs[1]), shape_of(inputs[2]), shape_of(inputs[3]))
  end
  return arranged
end

---@param name string
---@param what string
---@param mask lk.Tensor
---@param ... integer[] the shapes that it may have
local function check_mask(name, what, mask, ...)
  local texts = {}
  if mask.dtype ~= "bool" and not mask:is_floating_point() then
    errors.raise(name, "%s must be bool, and true where a query may not look, or floating-point, got %s", what,
      mask.dtype)
  end
  for i, shape in ipairs({ ... }) do
    texts[i] = ("[%s]"):format(table.concat(shape, ", "))
    if texts[i] == shape_of(mask) then
      return
    end
  end
  errors.raise(name, "%s must have shape %s, got %s", what, table.concat(texts, " or "), shape_of(mask))
end

--- Returns a mask as what it adds to the scores.
---@param mask lk.Tensor
---@param dtype string
---@return lk.Tensor
local function as_bias(mask, dtype)
  if mask.dtype == "bool" then
    return ops.zeros_like(mask, { dtype = dtype }):masked_fill(mask, -math.huge)
  end
  return mask:to(dtype)
end

--- Both masks are true, or minus infinity, where a query may not look.
---@param a lk.Tensor?
---@param b lk.Tensor?
---@return lk.Tensor?
local function combine(a, b)
  if not a or not b then
    return a or b
  elseif a.dtype == "bool" and b.dtype == "bool" then
    return a:logical_or(b)
  end
  local dtype = a.dtype == "bool" and b.dtype or a.dtype
  return as_bias(a, dtype) + as_bias(b, dtype)
end

--- Returns the call's masks as one, which expands to [batch, heads, queries, keys].
---@param name string
---@param call lk.HeadCall
---@param scores integer[] that shape
---@param is_batched boolean
---@return lk.Tensor?
local function read_masks(name, call, scores, is_batched)
  local batch, heads, queries, keys = table.unpack(scores)
  local mask, padding = call.attn_mask, call.key_padding_mask
  if mask then
    check_mask(name, "attn_mask", mask, { queries, keys }, { batch * heads, queries, keys })
    mask = mask:dim() == 3 and mask:reshape(scores) or mask
  end
  if padding then
    check_mask(name, "key_padding_mask", padding, is_batched and { batch, keys } or { keys })
    padding = padding:reshape({ batch, 1, 1, keys })
  end
  return combine(mask, padding)
end

--- Returns the mask as scaled_dot_product_attention takes it.
---@param mask lk.Tensor?
---@param dtype string
---@return lk.Tensor?
local function for_kernel(mask, dtype)
  return mask and (mask.dtype == "bool" and mask:logical_not() or mask:to(dtype))
end

--- Returns the heads of the queries, the keys and the values, with any keys that the layer adds.
---@param layer lk.HeadWeights
---@param call lk.HeadCall
---@param inputs lk.Tensor[]
---@return lk.Tensor[]
local function project(layer, call, inputs)
  local packed, bias, heads = layer.in_proj_weight, layer.in_proj_bias, {}
  local weights = packed and packed:chunk(3) or { layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight }
  local biases, width = bias and bias:chunk(3) or {}, layer.embed_dim // layer.num_heads
  local statics, extras = { nil, call.static_k, call.static_v }, { nil, layer.bias_k, layer.bias_v }
  for i, x in ipairs(inputs) do
    if statics[i] then
      heads[i] = statics[i]:reshape({ #x, layer.num_heads, statics[i]:size(2), width })
    else
      x = ops.linear(x, weights[i], biases[i])
      x = extras[i] and ops.cat({ x, extras[i]:to(x.dtype):expand({ #x, 1, -1 }) }, 2) or x
      heads[i] = x:reshape({ #x, x:size(2), layer.num_heads, width }):transpose(2, 3)
    end
    heads[i] = i > 1 and layer.add_zero_attn and ops.pad(heads[i], { 0, 0, 0, 1 }) or heads[i]
  end
  return heads
end

--- Returns the share of each key in each query's result. One that sees no key gets zeros, as in the fused kernels.
---@param query lk.Tensor
---@param key lk.Tensor
---@param mask lk.Tensor?
---@return lk.Tensor
local function attention_weights(query, key, mask)
  local scores = (query * query:size(4) ^ -0.5):matmul(key:transpose(3, 4))
  if not mask then
    return scores:softmax(4)
  end
  local bias = as_bias(mask, scores.dtype)
  local is_blind = bias:eq(-math.huge):all(-1, true) --[[@as lk.Tensor]]
  return (scores + bias:masked_fill(is_blind, 0)):softmax(4):masked_fill(is_blind, 0)
end

---@param layer lk.HeadWeights
---@param call lk.HeadCall
---@param inputs lk.Tensor[]
---@param mask lk.Tensor?
---@param keys integer how many the call gave
---@return lk.Tensor result, lk.Tensor? weights
local function attend(layer, call, inputs, mask, keys)
  local query, key, value = table.unpack(project(layer, call, inputs))
  local added, is_causal, dropout = key:size(3) - keys, call.is_causal, layer.training and layer.dropout or 0
  if is_causal and (call.need_weights or added > 0) then
    local later = ops.ones({ query:size(3), keys }, { dtype = "bool", device = query.device }):triu(1)
    mask, is_causal = combine(mask, later), false
  end
  mask = mask and added > 0 and ops.pad(mask, { 0, added }) or mask
  local y, weights
  if call.need_weights then
    weights = ops.dropout(attention_weights(query, key, mask), dropout)
    y, weights = weights:matmul(value), call.average_attn_weights and weights:mean(2) or weights
  else
    y = ops.scaled_dot_product_attention(query, key, value, for_kernel(mask, query.dtype), dropout, is_causal)
  end
  return y:transpose(2, 3):flatten(3), weights
end

--- Returns the joined heads, laid out as the query is, and the attention weights if the call needs them.
---@param name string
---@param layer lk.HeadWeights
---@param call lk.HeadCall
---@param query lk.Tensor
---@param key lk.Tensor
---@param value lk.Tensor
---@return lk.Tensor result, lk.Tensor? weights
return function(name, layer, call, query, key, value)
  local inputs = arrange(name, layer, { query, key, value })
  local keys = (call.static_k or inputs[2]):size(2)
  local mask = read_masks(name, call, { #inputs[1], layer.num_heads, inputs[1]:size(2), keys }, query:dim() == 3)
  local is_plain = not (call.need_weights or call.static_k or call.static_v or layer.bias_k or layer.add_zero_attn)
  local packed_weight = is_plain and rawequal(query, key) and rawequal(key, value) and layer.in_proj_weight or nil
  local y, weights
  if packed_weight then
    local packed = ops.linear(inputs[1], packed_weight, layer.in_proj_bias)
    y = ops.self_attention(packed, layer.num_heads, for_kernel(mask, packed.dtype),
      layer.training and layer.dropout or 0, call.is_causal)
  else
    y, weights = attend(layer, call, inputs, mask, keys)
  end
  if query:dim() == 2 then
    return y:squeeze(1), weights and weights:squeeze(1)
  end
  return layer.batch_first and y or y:transpose(1, 2), weights
end
