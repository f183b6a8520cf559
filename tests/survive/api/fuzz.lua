-- lockstep fuzz.lua SEED CALLS MANUAL_FOLDER: makes that many calls to everything that a script can call. Each must
-- return or raise, and soon, and nothing may be left behind. It writes files where it runs.
local confinement = require("survive.api.confinement")
local errors = require("lockstep.errors")
local lk = require("lockstep")
local registry = require("lockstep.nn.registry")
local surface = require("survive.api.surface")
local targets = require("survive.api.targets")
local trail = require("survive.trail")
local usage = require("survive.usage")
local values = require("survive.api.values")

local seed, calls, manual = tonumber(arg[1]), tonumber(arg[2]), arg[3]

-- Instructions and processor time, since a busy machine changes neither.
local MOST_INSTRUCTIONS, MOST_SECONDS, MOST_TRIES_TO_CONSTRUCT = 3e7, 5, 100

local scope, findings, current = values.scope, {}, nil

local unknown_option = errors.unknown_option
function errors.unknown_option(name, key, known)
  current.option_names = key == "unknown" and known or current.option_names
  return unknown_option(name, key, known)
end

local touched

function scope.call(fn, ...)
  local arguments, repeats = table.pack(...), 2
  touched = ...
  function scope.again()
    repeats = repeats - 1
    return repeats >= 0 and fn(table.unpack(arguments, 1, arguments.n))
  end

  return fn(...)
end

local function member_of(receiver, name)
  return name:find("^__") and debug.getmetatable(receiver)[name] or receiver[name]
end

function scope.method(receiver, name, ...)
  if type(receiver) == "function" then
    return scope.call(receiver, ...)
  end
  return scope.call(member_of(receiver, name), receiver, ...)
end

function scope.without_self(receiver, name, ...)
  return scope.call(member_of(receiver, name), ...)
end

--- A bad call may show only when its result, or the object that it changed, is used.
local function use(value)
  if lk.is_tensor(value) then
    return value:numel() < 1e4 and tostring(value) and value:sum():backward()
  elseif type(value) == "table" and not surface.is_callable(value) then
    return value.wait and value:wait() or value.step and value:step()
  elseif surface.is_callable(value) then
    local _ = registry.is_module(value) and scope.HERE ~= "cpu" and value:to(scope.HERE)
    local output = value(scope.ones({ 2, 3 }))
    return lk.is_tensor(output) and use(output)
  end
end

--- On a GPU, this share of the calls that work, and fewer of the others, are made again inside a captured function.
local CAPTURED_SHARE = lk.dist.device() == "cpu" and 0 or 1 / 4

local thousands

local function new_thread(fn)
  local thread = coroutine.create(fn)
  debug.sethook(thread, function()
    thousands = thousands + 1
    assert(thousands * 1000 < MOST_INSTRUCTIONS, "the fuzzer has lost patience")
  end, "", 1000)
  return thread
end

--- Makes the call in a capture, and replays that once all that the call was given has gone. The fuzzer's own state
--- changes with every call, which would keep it from capture, so the call is hidden in a coroutine in the registry.
local function replay(fn)
  local unwatched, count, swallows = debug.getregistry, scope.ones({}), math.random(2) == 1
  local captured = lk.capture(function()
    count:add_(1)
    local returned, result = (unwatched().fuzzed or type)(0)
    return assert(returned or swallows, result) and result
  end)
  captured()
  local thread = new_thread(fn)
  unwatched().fuzzed = coroutine.wrap(function()
    return coroutine.resume(thread)
  end)
  pcall(captured)
  unwatched().fuzzed = nil
  coroutine.close(thread)
  values.forget()
  collectgarbage()
  captured()
  captured()
end

--- Runs in a coroutine, which gives a yield somewhere to go, and takes with it any scope that is left open.
local function run(source, fn, ...)
  thousands = 0
  local thread, started = new_thread(fn), os.clock()
  local returned, result = coroutine.resume(thread, ...)
  if coroutine.status(thread) == "suspended" and math.random(2) == 1 then
    returned, result = coroutine.resume(thread)
  end
  coroutine.close(thread)
  if thousands * 1000 >= MOST_INSTRUCTIONS or os.clock() - started > MOST_SECONDS then
    findings[current.name] = "this runs on and on: " .. source
  end
  return returned, result
end

local attempts = 0

local function attempt(target, arguments, hostility)
  if findings[target.name] then
    return
  end
  local source = target:call(arguments, hostility)
  current, touched = target, nil
  trail(source)
  local returned, result = run(source, assert(load("return " .. source, "=fuzz", "t", scope)))
  confinement.restore()
  local message = not returned and (type(result) == "string" and result or "") or nil
  local is_new = not values.is_costly(source) and target:learn(arguments, message)
  if returned and is_new and not rawequal(result, touched) then
    targets.add_methods(("(%s)"):format(source), result, target.name:match("[%w_]+$"))
  end
  if returned then
    local changed = target.member and touched
    run("using " .. source, use, result)
    run("using the receiver of " .. source, use, changed)
    confinement.restore()
  end
  if CAPTURED_SHARE > 0 and math.random() < (returned and CAPTURED_SHARE or CAPTURED_SHARE / 8) then
    trail("in a capture: " .. source)
    run("in a capture: " .. source, replay, load("return " .. source, "=fuzz", "t", scope))
    confinement.restore()
  end
  touched, attempts = nil, attempts + 1
  values.forget()
  local _ = attempts % 20 == 0 and collectgarbage("step")
  math.randomseed(seed, attempts) -- since the call may have been to lk.manual_seed
end

local function discover()
  for _, source in ipairs(values.SENSIBLE) do
    local value = load("return " .. source, "=fuzz", "t", scope)()
    targets.add_methods(("(%s)"):format(source), value, source)
  end
  surface.walk(manual, function(source, value)
    if surface.is_callable(value) then
      targets.add_function(source)
    elseif type(value) == "userdata" then
      targets.add_methods(("(%s)"):format(source), value, source)
    end
  end)
  values.forget()
end

local function vast()
  return "1 << 50"
end

local function explore(target, tries)
  for _, opening in ipairs(values.OPENINGS) do
    local _ = #target.successes == 0 and attempt(target, opening, 0)
  end
  for _ = 1, tries do
    local _ = #target.successes == 0 and attempt(target, target:arguments(0), 0)
  end
  attempt(target, target:question(target.successes[1] or {}), 0)
  for _, spoil in ipairs({ vast, values.hostile }) do
    for _, arguments in ipairs(target:variations(spoil)) do
      attempt(target, arguments, 0)
    end
  end
  for _ = 1, target.successes[1] and target.successes[1][1] == "state()" and 5 * calls or 0 do
    attempt(target, { ("state(%d, %s)"):format(math.random(30), values.hostile()) }, 0)
  end
  for _ = 1, calls do
    attempt(target, target:arguments(0.7), 0.7)
  end
end

-- Lua drops a finalizer that finds no room on the stack, which would look like a leak of ours. So it collects between
-- calls, and within one only when a hook or the tensor allocator asks.
collectgarbage("stop")
lk.manual_seed(seed)
discover()
local bytes, descriptors = usage.tensor_bytes(), usage.descriptors("self")
local constructors, unbuilt = 0, {}
for _, target in ipairs(targets.list) do -- which grows meanwhile
  local is_constructor = target.name:find("%.%u%w*$") and not target.member
  explore(target, is_constructor and MOST_TRIES_TO_CONSTRUCT or calls)
  constructors = constructors + (is_constructor and 1 or 0)
  unbuilt[#unbuilt + 1] = is_constructor and #target.successes == 0 and target.name or nil
end
if #unbuilt > constructors / 8 then
  findings.values = "SENSIBLE cannot build these, so their methods went untried: " .. table.concat(unbuilt, " ")
end

trail("the end")
bytes, descriptors = usage.tensor_bytes() - bytes, usage.descriptors("self") - descriptors
findings.memory = bytes > 0 and ("%d bytes of tensors have leaked"):format(bytes) or nil
findings.files = descriptors > 0 and ("%d file descriptors have leaked"):format(descriptors) or nil
for _, target in ipairs(targets.list) do
  print(("%s: %s"):format(target.name, #target.successes > 0 and "worked" or "only raised"))
end
print(("%d calls to %d targets"):format(attempts, #targets.list))
for name, finding in lk.pairs(findings) do
  io.stderr:write(("FOUND in %s: %s\n"):format(name, finding))
end
assert(not next(findings), "see above")
