--- Makes the class of a layer that calls one function of nn.functional, and gives it the layer's settings by name.
local core = require("lockstep.core")
local plain_layer = require("lockstep.nn.plain_layer")

---@param value any
---@return string
local function show(value)
  if type(value) ~= "table" or getmetatable(value) then
    return tostring(value)
  end
  local texts = {}
  for place in next, value do
    for i = #texts + 1, place do -- a list of sizes may have gaps
      texts[i] = tostring(value[i])
    end
  end
  return ("{%s}"):format(table.concat(texts, ", "))
end

---@param name string
---@param fn function
---@param settings lk.Setting[]
---@param how? { inputs?: 2|3|4, heeds_training?: boolean } forward takes one tensor unless `inputs` says otherwise
---@return lk.Module
return function(name, fn, settings, how)
  local inputs, heeds_training = how and how.inputs, how and how.heeds_training
  local Layer = plain_layer(name, settings, function(self, a, b, c, d)
    local options = {}
    for _, setting in ipairs(settings) do
      options[setting[1]] = self[setting[1]]
    end
    options.inplace = nil -- no layer works in place
    if heeds_training then
      options.training = self.training
    end
    if inputs == 4 then
      return fn(a, b, c, d, options)
    elseif inputs == 3 then
      return fn(a, b, c, options)
    elseif inputs == 2 then
      return fn(a, b, options)
    end
    return fn(a, options)
  end)

  function Layer:extra_repr()
    local shown = {}
    for _, setting in ipairs(settings) do
      local value = self[setting[1]]
      if value ~= setting.default and not core.is_tensor(value) then
        shown[#shown + 1] = ("%s = %s"):format(setting[1], show(value))
      end
    end
    return table.concat(shown, ", ")
  end

  return Layer
end
