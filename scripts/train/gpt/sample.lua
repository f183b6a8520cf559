-- Text from a model.
local lk = require("lockstep")

local sample = {}

local REPLACEMENT = "\u{FFFD}"

--- Adds `count` tokens to a list, each drawn given those before it.
---@param model GPT
---@param ids integer[]
---@param count integer
---@param temperature number
---@param top_k integer
---@return integer[] ids
function sample.continue(model, ids, count, temperature, top_k)
  local _ <close> = lk.no_grad()
  for _ = 1, count do
    local recent = table.move(ids, math.max(1, #ids - model.settings.n_positions + 1), #ids, 1, {})
    local logits = model(lk.tensor({ recent }, { dtype = "int64", device = model.wte.weight.device }), true)[1]
    local likeliest, tokens = logits:to("cpu"):topk(math.min(top_k, #logits))
    local choice = temperature > 0 and (likeliest / temperature):softmax(1):multinomial(1):item() or 0
    ids[#ids + 1] = tokens[choice + 1]:item()
  end
  return ids
end

--- A model may write bytes that are not UTF-8, or that would command a terminal.
---@param text string
---@return string
function sample.printable(text)
  local valid = text:gsub("[\x80-\xFF][\x80-\xBF]*", function(character)
    return not (utf8.len(character) and utf8.codepoint(character) >= 0xA0) and REPLACEMENT
  end)
  return (valid:gsub("[^%C\t\r\n]", REPLACEMENT))
end

return sample
