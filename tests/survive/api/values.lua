-- The fuzzer's arguments. Each is Lua source, so that a call can be made afresh, changed and shown.
local Rig = require("survive.api.rig")
local lk = require("lockstep")
local usage = require("survive.usage")

local values = {}

--- Enough to get past most checks.
values.SENSIBLE = {
  "1", "1", "2", "3", "3", "3", "0", "0.5", "true", "{}", "{ 2, 3 }", "{ 0 }", "{ 'file' }", "'file'", "'file'",
  "HERE", "'bfloat16'", "leaf{ 3, 3 } * 2", "ones{ 2, 3 }", "ones{ 2, 3 }", "ones{ 3, 3 }", "ones{ 3 }",
  "ones{ 2, 3, 3 }", "ones{ 2, 3, 3, 3 }", "range()", "leaf{ 2, 3 }", "leaf{}",
  "{ ones{ 2, 3 }, leaf{ 2, 3 } }", "{ weight = ones{ 3, 3 }, bias = ones{ 3 } }", "{ HERE, THERE }",
  "function(...) return ... end", "linear()", "linear():parameters()", "lk.optim.SGD({ leaf{ 3 } })",
  "lk.optim.Adam({ leaf{ 3 } })", "{ model = linear(), step = 1 }", "file('a,b\\n1,2\\n3,4\\n5,6\\n')",
  "rig().ddp", "rig().optimizer", "rig().optimizer", "{ rig().schedule }",
}

local SAME = "function(...) return ... end"

--- Common forms of a call, where the search for one that works begins. Named fields are options.
values.OPENINGS = {
  { "ones{ 3, 3 }" }, { "leaf{ 3, 3 }", "ones{ 3, 3 }" }, {}, { "1" }, { "1", "1" }, { "{ 3, 3 }" }, { "{ 'file' }" },
  { "3" }, { "3", "3" }, { "3", "3", "3" }, { "leaf{ 2, 3 }", "1" }, { "leaf{ 2, 3 }", "{ 2, 3 }" },
  { "leaf{ 2, 3 }", "1", "1" }, { "ones{ 2, 3, 3, 3 }" }, { "leaf{ 2, 3, 3, 3 }", "2" },
  { "{ ones{ 2, 3 }, leaf{ 2, 3 } }" }, { "{ 0 }" }, { "leaf{}", "{ leaf{} }" }, { SAME },
  { SAME, "{ leaf{ 3 }:double():detach():requires_grad_() }" }, { "HERE" }, { "state()" }, { "linear()" },
  { "linear()", "{ HERE, THERE }" }, { "leaf{ 2, 3 }", "{ HERE, THERE }" }, { "rig().optimizer", "1" },
  { "rig().optimizer", SAME }, { "rig().optimizer", "{ 3 }" }, { "rig().optimizer", "1", "3" }, { "'file'", "1" },
  { "'file'", "'file'" }, { "'file'", "ones{ 3 }" }, { "'file'", "{ weight = ones{ 3, 3 } }" },
  { "checkpoint()", "{ model = linear() }" }, { "checkpoint()" }, { "file('a,b\\n1,2\\n3,4\\n5,6\\n')" },
  { "file('a,b\\n1,2\\n3,4\\n5,6\\n')", dtype = "'uint16'" },
  { name = "'Same'", forward = "function(_, ...) return ... end", backward = "function(_, ...) return ... end" },
}

-- Sizes are tiny or beyond any memory. One in between would only be slow.
local HOSTILE = {
  { "nil", "false", "io.stdin", "coroutine.create(type)", "coroutine.running()", "require('lockstep.json').null" },
  { "0", "-1", "-3", "1 << 31", "1 << 32", "1 << 50", "-(1 << 50)", "math.maxinteger", "math.mininteger" },
  { "1 << 50", "-0.0", "1.5", "-0.5", "1e300", "-1e300", "1e-320", "0 / 0", "1 / 0", "-1 / 0", "2 ^ 63" },
  { "''", "'3'", "'a\\0b'", "'%s%n%'", "'\\xff\\xfe'", "('x'):rep(100000)", "'cpu:1'", "'cpu:-1'", "'cpu:9999999999'" },
  { "'cpu'", "THERE", "'cuda:63'", "'cuda:9999999999'", "lk.ones{ 2, 3 }", "lk.ones{}", "{ lk.ones{ 3 }, ones{ 3 } }" },
  { "{ -1 }", "{ 1 << 50 }", "{ 0, 1 << 50 }", "{ 1 << 32, 1 << 32 }", "{ 1, nil, 3 }", "{ [1 << 50] = 1 }" },
  { "cyclic(1)", "cyclic('key')", "nested(13, 1)", "nested(300, ones{ 1 })", "{ [cyclic(1)] = cyclic(1) }" },
  { "liar(function() error('a metamethod') end)", "liar(function() return 1 << 50 end)", "liar(function() end)" },
  { "freed(ones{ 2, 3 })", "freed(leaf{ 2, 3 })", "{ freed(leaf{ 3 }) }", "{ weight = freed(ones{ 3, 3 }) }" },
  { "ones{}", "ones{ 0 }", "ones{ 0, 3 }", "ones{ 1 << 50, 0 }", "ones{ 2, 3 } / 0", "ones{ 2, 3 }:to(THERE)" },
  { "ones{}:expand{ 2, 3 }", "ones{}:expand{ 1 << 50 }", "leaf{}:expand{ 1 << 48, 3 }", "ones{ 3, 2 }:t()" },
  { "shared()", "shared():t()", "shared():narrow(1, 1, 2)", "shared():narrow(1, 2, 2)", "shared()[1]:expand{ 3, 3 }" },
  { "ones{ 2, 3 }:bool()", "ones{ 2, 3 }:half()", "ones{ 2, 3 }:double()", "range() - (1 << 50)" },
  { "hooked(HOOK)", "{ hooked(HOOK) }", "layer(HOOK)", "{ state_dict = HOOK, load_state_dict = HOOK }" },
  { "HOOK" },
  { "nn.Module", "nn.Linear", "tangle()", "stripped(linear())", "setmetatable({}, nn.Linear)" },
}

local HOOKS = {
  "error('a hook')", "error()", "error({})", "coroutine.yield()", "again()", "free_all()", "collectgarbage()",
  "return io.stdin, 1", "return freed(ones{ 2, 3 })", "return ones{ 7 }", "return cyclic(1)", "(...):free()",
  "rig().step()", "return 0 / 0",
}

function values.pick(list)
  return list[math.random(#list)]
end

-- Deep enough to exhaust a stack, and so too slow to try as often as the rest.
local ABYSSES = { "nested(100000, 1)", "tower(300)" }

function values.is_costly(source)
  return source:find(ABYSSES[1], 1, true) or source:find(ABYSSES[2], 1, true)
end

function values.hostile()
  if math.random(20) == 1 then
    return ("state(%d, %s)"):format(math.random(30), values.hostile())
  end
  if math.random(200) == 1 then
    return values.pick(ABYSSES)
  end
  return (values.pick(values.pick(HOSTILE)):gsub("HOOK", function()
    return ("function(...) %s end"):format(values.pick(HOOKS))
  end))
end

--- What the sources may name. `again` repeats the call that is being made.
local scope = setmetatable({ lk = lk, nn = lk.nn, again = type }, { __index = _G })
values.scope = scope
scope.HERE, scope.THERE = table.unpack(usage.DEVICES)

local made, shared, rig = {}, nil, nil

--- Lets go of what the last call was given.
function values.forget()
  made, shared, rig, values.receiver, scope.again = {}, nil, nil, nil, type
end

function scope.ones(shape)
  made[#made + 1] = lk.ones(shape, { device = scope.HERE })
  return made[#made]
end

function scope.range()
  return lk.arange(0, 2):to(scope.HERE)
end

function scope.linear()
  return lk.nn.Linear(3, 3):to(scope.HERE)
end

function scope.leaf(shape)
  return scope.ones(shape):requires_grad_()
end

function scope.free_all()
  for _, tensor in ipairs(made) do
    tensor:free()
  end
end

function scope.freed(tensor)
  tensor:free()
  return tensor
end

--- One tensor for the whole call, so that its views overlap.
function scope.shared()
  shared = shared or scope.ones({ 3, 3 })
  return shared
end

function scope.rig()
  rig = rig or Rig.new(type)
  return rig
end

function scope.hooked(hook)
  local tensor = scope.leaf({ 2, 3 }) * 2
  tensor:register_hook(hook)
  return tensor
end

function scope.layer(hook)
  local layer = scope.linear()
  layer:register_forward_hook(hook)
  layer.weight:register_hook(hook)
  return layer
end

function scope.cyclic(key)
  local cycle = {}
  cycle[key] = cycle
  return cycle
end

function scope.nested(depth, value)
  for _ = 1, depth do
    value = { value }
  end
  return value
end

function scope.liar(answer)
  return setmetatable({}, { __len = answer, __pairs = answer, __call = answer, __tostring = answer, __eq = answer })
end

--- A module that holds itself.
function scope.tangle()
  local module = lk.nn.Sequential(scope.linear())
  module[1].parent = module
  return module
end

function scope.tower(height)
  local module = scope.linear()
  for _ = 1, height do
    module = lk.nn.Sequential(module)
  end
  return module
end

function scope.stripped(module)
  module.weight:free()
  return module
end

--- The state_dict of the object whose method is being called, with `value` in place of one of its fields.
function scope.state(place, value)
  local has_state = type(values.receiver) == "table" and values.receiver.state_dict
  local state, fields = has_state and values.receiver:state_dict() or {}, {}
  local function list(holder)
    for key, field in lk.pairs(holder) do
      fields[#fields + 1] = { holder, key }
      local _ = type(field) == "table" and list(field)
    end
  end
  list(state)
  if place and #fields > 0 then
    local holder, key = table.unpack(fields[place % #fields + 1])
    holder[key] = value
  end
  return state
end

function scope.receiver(value)
  values.receiver = value
  return value
end

function scope.checkpoint()
  lk.dist.save_checkpoint("checkpoint", { model = scope.linear() })
  return "checkpoint"
end

function scope.file(contents)
  local file <close> = assert(io.open("written", "wb"))
  file:write(contents)
  return "written"
end

return values
