--- The settings with which an optimizer last stepped, as texts that ranks can compare.
local core = require("lockstep.core")

local settings = {}

--- Each of these has a hint slot to itself, so that a GPU can name it without asking the other ranks. The settings of
--- a script's own optimizer share the slots that are left.
local NAMED_HINTS = { "lr", "betas", "eps", "weight_decay", "momentum", "optimizer", "max_norm" }

local hints = {}
for i, key in ipairs(NAMED_HINTS) do
  hints[key] = i - 1
end

---@param key string
---@return integer hint from 0
function settings.hint_of(key)
  if not hints[key] then
    local sum = 0
    for i = 1, #key do
      sum = sum * 31 + key:byte(i)
    end
    hints[key] = #NAMED_HINTS + sum % (core.monitor_limits.hints - #NAMED_HINTS)
  end
  return hints[key]
end

--- Returns a text that is equal for two values only if they have the same effect.
---@param value any a number, a boolean, a string, or a list of those
---@return string
function settings.text_of(value)
  if type(value) == "table" then
    local texts = {}
    for i, entry in ipairs(value) do
      texts[i] = settings.text_of(entry)
    end
    return "{ " .. table.concat(texts, ", ") .. " }"
  elseif type(value) ~= "number" then
    return tostring(value)
  end
  local short = ("%.12g"):format(value + 0.0)
  return tonumber(short) == value and short or ("%.17g"):format(value)
end

--- This describes one parameter group. It refers to no tensor, since a monitor keeps it.
---@class lk.SteppedGroup
---@field index integer
---@field values table<string, any> copies of its settings
---@field step lk.LastStep

--- The groups of an optimizer share this.
---@class lk.LastStep
---@field name string of the optimizer's class
---@field where string?
---@field max_norm number? to which the gradients were clipped before it

---@param old any
---@param new any
---@return boolean
local function is_same_list(old, new)
  if type(old) ~= "table" or type(new) ~= "table" or #old ~= #new then
    return false
  end
  for i = 1, #new do
    if old[i] ~= new[i] then
      return false
    end
  end
  return true
end

--- Tells the stepper of each setting that has changed since the last step.
---@param stepper lk.Stepper
---@param stepped lk.SteppedGroup
---@param group table
---@param keys string[] sorted
function settings.update(stepper, stepped, group, keys)
  local values = stepped.values
  for i = 1, #keys do
    local key = keys[i]
    local value = group[key]
    if value ~= values[key] and not is_same_list(values[key], value) then
      values[key] = type(value) == "table" and table.move(value, 1, #value, 1, {}) or value
      local hint, text = settings.hint_of(key), ""
      for _, other in ipairs(keys) do
        if hints[other] == hint then
          text = ("%s%s=%s;"):format(text, other, settings.text_of(values[other]))
        end
      end
      stepper:set(stepped.index, hint, text)
    end
  end
end

--- Returns everything that affected the group's last step.
---@param stepped lk.SteppedGroup?
---@return table<string, string>?
function settings.describe(stepped)
  if not stepped or not stepped.step.where then
    return nil
  end
  local texts = { optimizer = stepped.step.name }
  for key, value in next, stepped.values do
    texts[key] = settings.text_of(value)
  end
  texts.max_norm = texts.max_norm or stepped.step.max_norm and settings.text_of(stepped.step.max_norm)
  return texts
end

return settings
