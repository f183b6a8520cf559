-- What the fuzzer can call, and what it has learnt about each. A target is a function of the library, or a method of
-- something that a call has returned.
local lk = require("lockstep")
local surface = require("survive.api.surface")
local values = require("survive.api.values")

local pick = values.pick

local targets = { list = {} }

local LONGEST_SOURCE, MOST_RECEIVERS = 300, 4



local by_key, classes, objects = {}, {}, {}

local Target = {}
Target.__index = Target

local function copy(arguments)
  local result = {}
  for key, source in next, arguments do
    result[key] = source
  end
  return result
end

local function find(key, name, member)
  if not by_key[key] then
    by_key[key] = setmetatable({ name = name, member = member, receivers = {}, option_names = {}, words = {} }, Target)
    by_key[key].outcomes, by_key[key].leads, by_key[key].successes = {}, { {} }, {}
    table.insert(targets.list, by_key[key])
  end
  return by_key[key]
end

function targets.add_function(source)
  find(source, source)
end

local function methods_of(value)
  local methods = type(value) == "function" and { __call = value } or surface.members(value)
  for name, member in next, debug.getmetatable(value) or {} do
    methods[name] = tostring(name):find("^__") and name ~= "__gc" and member or methods[name]
  end
  return methods
end

--- Makes targets of the methods of a value, which `source` makes afresh. `maker` names one that has no class.
function targets.add_methods(source, value, maker)
  local kind, metatable = type(value), debug.getmetatable(value)
  if kind ~= "table" and kind ~= "userdata" and kind ~= "function" or io.type(value) or #source > LONGEST_SOURCE then
    return
  end
  local name = metatable and rawget(metatable, "__name") or maker .. "()"
  local class = classes[name] or { sources = {}, targets = {} }
  if not classes[name] then
    classes[name] = class
    for member, method in lk.pairs(methods_of(value)) do
      local origin = type(method) == "function" and surface.origin(method)
      if origin then
        local target = find(member .. origin .. (origin:find("^=") and name or ""), name .. ":" .. member, member)
        table.insert(target.receivers, class.sources)
        class.has_methods = true
      end
    end
    objects[#objects + 1] = class.has_methods and class.sources or nil
  end
  class.sources[#class.sources < MOST_RECEIVERS and #class.sources + 1 or math.random(2, MOST_RECEIVERS)] = source
end

function Target:argument(hostility)
  local roll = math.random()
  if roll < hostility then
    return math.random(8) == 1 and ("{ %s, %s }"):format(self:argument(0.5), self:argument(0.5)) or values.hostile()
  elseif roll > 0.95 then
    return pick(pick(objects))
  end
  return roll > 0.8 and #self.words > 0 and pick(self.words) or pick(values.SENSIBLE)
end

--- With an option that does not exist, whose error tells which do.
function Target:question(arguments)
  local asking = copy(arguments)
  asking.unknown = "1"
  return asking
end

--- Arguments that differ a little from some that got somewhere. The fields with names go in a table of options.
function Target:arguments(hostility)
  local arguments = copy(pick(#self.successes > 0 and math.random(3) > 1 and self.successes or self.leads))
  local roll, last = math.random(10), math.min(#arguments + 1, 6)
  if roll == 1 then
    return { table.unpack(arguments, 1, math.random(0, #arguments)) }
  elseif roll == 2 and #self.option_names == 0 then
    return self:question(arguments)
  elseif roll <= 5 and #self.option_names > 0 then
    arguments[pick(self.option_names)] = self:argument(hostility)
  else
    arguments[pick({ math.random(last), math.max(#arguments, 1), last })] = self:argument(hostility)
  end
  return arguments
end

--- Arguments that worked, with each argument and each option in turn replaced by what `spoil()` gives.
function Target:variations(spoil)
  local variations, slots = {}, { table.unpack(self.option_names) }
  local sound = self.successes[1]
  for position = 1, sound and #sound + 1 or 0 do
    slots[#slots + 1] = position
  end
  for i, slot in ipairs(sound and slots or {}) do
    variations[i] = copy(sound)
    variations[i][slot] = spoil()
  end
  return variations
end

--- The source of a call.
function Target:call(arguments, hostility)
  local list, options = { table.unpack(arguments) }, {}
  for key, source in lk.pairs(arguments) do
    options[#options + 1] = type(key) == "string" and ("[%q] = %s"):format(key, source) or nil
  end
  list[#list + 1] = #options > 0 and ("{ %s }"):format(table.concat(options, ", ")) or nil
  if not self.member then
    return ("call(%s)"):format(table.concat({ self.name, table.unpack(list) }, ", "))
  end
  local is_plain = hostility == 0 or math.random(2) == 1
  local receiver = "receiver" .. (is_plain and self.receivers[1][1] or pick(pick(self.receivers)))
  local form = math.random() < hostility / 5 and "without_self" or "method"
  return ("%s(%s)"):format(form, table.concat({ receiver, ("%q"):format(self.member), table.unpack(list) }, ", "))
end

--- Arguments that lead to a new outcome are kept, and so are the words that its message quotes. Returns if it is new.
function Target:learn(arguments, message)
  local outcome = message and message:gsub("^.-:%d+: ", ""):gsub(" the %l+ [\"%d-].*", ""):gsub("got .*", "")
    :gsub("%b[]", ""):gsub("[%d-]+", ""):sub(1, 50) or "success " .. math.random(6)
  if self.outcomes[outcome] or arguments.unknown then
    return false
  end
  self.outcomes[outcome] = true
  table.insert(message and self.leads or self.successes, arguments)
  for word in (message or ""):gsub("got .*", ""):gmatch('"[%w_]+"') do
    self.words[#self.words + 1] = #word < 30 and word or nil
  end
  return true
end

return targets
