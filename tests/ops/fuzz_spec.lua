-- Calls every op with arguments that no sensible script would give. Each call must work or raise a Lua error;
-- a crash, or a sanitizer's report, ends the run. LOCKSTEP_FUZZ_SEED and LOCKSTEP_FUZZ_CALLS vary the search.
local declared = require("ops.harness.declared")
local family = require("ops.harness.family")
local input = require("ops.harness.input")
local layouts = require("ops.harness.layouts")
local lk = require("lockstep")
local observe = require("ops.harness.observe")

local SEED = math.tointeger(os.getenv("LOCKSTEP_FUZZ_SEED")) or 1
local CALLS = math.tointeger(os.getenv("LOCKSTEP_FUZZ_CALLS")) or 150

-- Sizes are either tiny or beyond any memory, so that no call takes long.
local VAST = 1 << 50
local INTEGERS = { 0, 1, 1, 1, 2, 2, 3, -1, -1, -2, 9, -9, VAST, -VAST, math.maxinteger, math.mininteger }
local NUMBERS = { 0, 1, -1, 2, 0.5, -0.0, 1e300, -1e300, 0 / 0, 1 / 0, -1 / 0, math.maxinteger, math.mininteger }
local SHAPES = {
  {}, { 0 }, { 1 }, { 2 }, { 3 }, { 2, 3 }, { 2, 3 }, { 3, 2 }, { 1, 3 }, { 0, 3 }, { 2, 0 }, { 2, 3, 2 },
  { 1, 1, 1, 1, 1, 1, 2, 3 }, { 0, VAST }, { VAST, 0 },
}
local STRINGS = {
  "", "mean", "none", "sum", "tanh", "same", "reflect", "replicate", "circular", "cpu:1", "cpu:-1", "cpu:99999999999",
  "float16", "%s%n", "a\0b",
}

local function pick(list)
  return list[math.random(#list)]
end

local function list_of(make)
  local list = {}
  for i = 1, pick({ 0, 1, 1, 2, 2, 2, 3, 20 }) do
    list[i] = make()
  end
  return list
end

local function integer()
  return pick(INTEGERS)
end

local function number()
  return pick(NUMBERS)
end

local function same(x)
  return x
end

local DISGUISES = {
  same, same, same, same, same, same, layouts.transposed,
  function(x) return x:dim() < 8 and layouts.stepped(x) or x end,
  function(x) return x:to("cpu:1") end,
  function(x) return lk.full_like(x, x.dtype:find("float") and number() or 1) end,
  function(x) return x.dtype == "int64" and lk.full_like(x, integer()) or x end,
  function(x) return lk.ones({}, { dtype = x.dtype }):expand(x.shape) end,
  function(x) return lk.ones({}, { dtype = x.dtype }):expand(pick({ { VAST }, { VAST, 3 }, { 2, VAST } })) end,
}

-- The tensors of a call often agree, or an op that takes several would refuse nearly every call.
local usual_dtype, usual_shape
local function tensor()
  local dtype = math.random(3) > 1 and usual_dtype or pick({ "int64", pick(input.DTYPES) })
  local x = lk.randint(0, 2, math.random(2) == 1 and usual_shape or pick(SHAPES), { dtype = dtype })
  x.requires_grad = input.is_floating(dtype) and math.random(2) == 1
  x = pick(DISGUISES)(x)
  if math.random(50) == 1 then
    x:free()
  end
  return x
end

local MAKERS = {
  tensor = tensor,
  operand = function() return pick({ tensor, tensor, number })() end,
  tensors = function() return list_of(tensor) end,
  scalar = number,
  number = number,
  integer = integer,
  index = integer,
  dims = function() return math.random(2) == 1 and integer() or list_of(integer) end,
  sizes = function() return math.random(2) == 1 and integer() or list_of(integer) end,
  padding = function() return pick({ integer(), list_of(integer), pick(STRINGS) }) end,
  shape = function() return math.random(2) == 1 and pick(SHAPES) or list_of(integer) end,
  bool = function() return math.random(2) == 1 end,
  string = function() return pick(STRINGS) end,
  dtype = function() return pick(input.DTYPES) end,
  device = function() return pick({ "cpu", "cpu:1" }) end,
  generator = function() return lk.Generator():manual_seed(integer()) end,
}
MAKERS.cuts, MAKERS.extents = MAKERS.sizes, MAKERS.sizes

local cycle = {}
cycle[1] = cycle
local STRANGERS = { print, io.stdout, coroutine.create(print), cycle, { [2] = 1 }, { unknown = 1 }, { [true] = 1 } }

local function argument(kind)
  if math.random(12) > 1 then
    return MAKERS[kind]()
  end
  return pick({ tensor, number, MAKERS.string, MAKERS.bool, function() return pick(STRANGERS) end, same })()
end

local function argument_for(parameter)
  return argument(parameter.takes_tensor_too and math.random(2) == 1 and "tensor" or parameter.type)
end

local function arguments_for(parameters)
  local arguments, options, count = {}, {}, 0
  for i, parameter in ipairs(parameters) do
    if parameter.required or math.random(2) == 1 then
      if count == i - 1 and not parameter.by_name_only and math.random(10) > 1 then
        count, arguments[i] = i, argument_for(parameter)
      else
        options[parameter.name] = argument_for(parameter)
      end
    end
  end
  arguments[count + 1] = next(options) and options
  return table.unpack(arguments, 1, count + (next(options) and 1 or 0))
end

local function is_small(case)
  for _, described in ipairs(case.inputs) do
    if input.count(described.shape) > 500 then
      return false
    end
  end
  return true
end

local cases_of = {}
for _, listed in ipairs(require("ops.cases")) do
  for _, case in ipairs(listed.cases) do
    if case.op and is_small(case) then
      cases_of[case.op] = cases_of[case.op] or {}
      table.insert(cases_of[case.op], case)
    end
  end
end

--- Chance seldom gets past the checks of an op that is strict about shapes, so this spoils one argument of a case.
local function arguments_near(case, parameters)
  local tensors = observe.tensors(case)
  for i, x in ipairs(tensors) do
    tensors[i] = x:detach():requires_grad_(case.inputs[i].requires_grad)
  end
  local arguments, place = observe.arguments(case, tensors), math.random(#parameters)
  local options = family.is_options(arguments[#arguments]) and table.remove(arguments) or {}
  local holder, key = options, parameters[place].name
  if place <= #arguments then
    holder, key = arguments, place
  end
  local count, old = #arguments, holder[key]
  if type(old) == "table" and type(old[1]) == "number" then
    old[math.random(#old)] = integer()
  elseif lk.is_tensor(old) and math.random(2) == 1 then
    holder[key] = pick(DISGUISES)(old)
  else
    holder[key] = argument_for(parameters[place])
  end
  arguments[count + 1] = next(options) and options
  return table.unpack(arguments, 1, count + 1)
end

--- Reads a result and sends a gradient back through it, since either may be where a bad call shows.
local function use(result)
  if type(result) == "table" then
    result = result[1]
  end
  if type(result) == "userdata" and result:numel() < 1e4 then
    result:clone()
    if result.requires_grad then
      result:backward({ gradient = lk.ones_like(result) })
    end
  end
end

--- Makes many calls. Some must succeed, or the search would never have got past the argument checks.
local function fuzz(call)
  math.randomseed(SEED)
  local successes = 0
  for attempt = 1, 200 * CALLS do
    usual_dtype, usual_shape = pick({ "float32", "float64", pick(input.DTYPES) }), pick(SHAPES)
    local ok, message = pcall(function()
      use(call())
    end)
    successes = successes + (ok and 1 or 0)
    assert(ok or type(message) == "string" and not message:find("attempt to"), message)
    if attempt >= CALLS and successes > 0 then
      return
    end
  end
  error("no call succeeded")
end

local function live_bytes()
  collectgarbage()
  collectgarbage()
  return lk.memory_stats("cpu").live + lk.memory_stats("cpu:1").live
end

describe("hostile arguments give only Lua errors in", function()
  local live_before
  setup(function()
    live_before = live_bytes()
  end)

  teardown(function()
    assert(live_bytes() <= live_before, "a failed call has leaked a tensor")
  end)

  for name, op in pairs(declared) do
    it(name, function()
      local cases = cases_of[name] or cases_of[name:sub(1, -2)]
      fuzz(function()
        if cases and math.random(2) == 1 then
          return op.call(arguments_near(pick(cases), op.parameters))
        end
        return op.call(arguments_for(op.parameters))
      end)
    end)
  end

  local function subscript()
    return pick({ integer, tensor, tensor, MAKERS.dims, function() return pick({ "...", lk.newaxis }) end })()
  end

  local function key()
    return math.random(2) == 1 and argument(pick({ "index", "tensor" })) or list_of(subscript)
  end

  it("indexing", function()
    fuzz(function()
      return tensor()[key()]
    end)
  end)

  it("assignment", function()
    fuzz(function()
      local x = tensor()
      x[key()] = argument("operand")
      return x
    end)
  end)
end)
