-- GPT-2 as Hugging Face publishes it: a folder of model.safetensors, config.json, vocab.json and merges.txt.
local GPT = require("gpt.model")
local json = require("lockstep.json")
local lk = require("lockstep")
local outputs = require("outputs")

local published = {}

-- Any other value of these describes a model that GPT does not compute.
local SUPPORTED = {
  model_type = { gpt2 = true },
  activation_function = { gelu_new = true, gelu_pytorch_tanh = true, gelu = true },
  scale_attn_weights = { [true] = true },
  scale_attn_by_inverse_layer_idx = { [false] = true },
  add_cross_attention = { [false] = true },
  tie_word_embeddings = { [true] = true },
}
local SIZES = { "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner" }

---@param folder string
---@return table config
function published.read_config(folder)
  local path = folder .. "/config.json"
  local given = json.read(path)
  if type(given) ~= "table" then
    error(path .. " does not hold an object", 0)
  end
  for name, value in pairs(given) do
    if value == json.null then
      given[name] = nil
    elseif SUPPORTED[name] and not SUPPORTED[name][value] then
      error(("%s: %s = %s is not supported"):format(path, name, json.encode(value)), 0)
    end
  end
  for _, name in ipairs(SIZES) do
    if given[name] ~= nil and not (math.type(given[name]) == "integer" and given[name] > 0) then
      error(("%s: %s must be a positive integer, got %s"):format(path, name, json.encode(given[name])), 0)
    end
  end
  return GPT.config(given)
end

--- The blocks' matrices are published as [inputs, outputs], and nn.Linear's are the transpose. This goes both ways.
---@param name string
---@param tensor lk.Tensor
---@return lk.Tensor
local function other_layout(name, tensor)
  return name:find("^h%.") and tensor:dim() == 2 and tensor:t() or tensor
end

---@param model GPT
---@param folder string
function published.load_weights(model, folder)
  local path = folder .. "/model.safetensors"
  local whole <close>, weights = io.open(path), {}
  local index <close> = not whole and io.open(path .. ".index.json")
  local tensors = lk.load(index and path .. ".index.json" or path)
  for stored, tensor in pairs(tensors) do
    local name = stored:gsub("^transformer%.", "")
    -- Some files also hold each block's causal mask, and a copy of the tied weight.
    if not (name:find("%.attn%.bias$") or name:find("%.attn%.masked_bias$") or name == "lm_head.weight") then
      weights[name] = other_layout(name, tensor)
    end
  end
  weights["wte.weight"] = weights["wte.weight"] or tensors["lm_head.weight"]
  model:load_state_dict(weights)
end

---@param folder string
function published.make_folder(folder)
  local quoted = "'" .. folder:gsub("'", "'\\''") .. "'"
  if not os.execute(("mkdir -p -- %s && test -w %s"):format(quoted, quoted)) then
    error("cannot write to the folder " .. folder, 0)
  end
end

--- The paths that `write` fills.
---@param folder string
---@return string[]
function published.files(folder)
  return { folder .. "/model.safetensors", folder .. "/config.json", folder .. "/vocab.json", folder .. "/merges.txt" }
end

---@param path string
---@param text string
local function write_file(path, text)
  local file = assert(io.open(path, "wb"))
  assert(file:write(text))
  assert(file:close())
end

---@param folder string
---@param model GPT
---@param tokenizer Tokenizer
function published.write(folder, model, tokenizer)
  local weights = {}
  for name, tensor in pairs(model:state_dict()) do
    weights["transformer." .. name] = other_layout(name, tensor)
  end
  for _, path in ipairs(published.files(folder)) do
    outputs.set_aside(path)
  end
  lk.save(folder .. "/model.safetensors", weights, { metadata = { format = "pt" } })
  local config, separator = GPT.config(model.settings), tokenizer.separator or json.null
  config.model_type, config.architectures = "gpt2", { "GPT2LMHeadModel" }
  config.bos_token_id, config.eos_token_id = separator, separator
  write_file(folder .. "/config.json", json.encode(config) .. "\n")
  write_file(folder .. "/vocab.json", json.encode(tokenizer.ids) .. "\n")
  write_file(folder .. "/merges.txt", "#version: 0.2\n" .. table.concat(tokenizer.merges, "\n") .. "\n")
end

return published
