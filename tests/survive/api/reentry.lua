-- lockstep reentry.lua SEED STRIDE: does every STRIDE-th deed at every place where a training step calls a script back,
-- and then several at once. Whatever raises, a new model must then train, and nothing may be left allocated.
local Rig = require("survive.api.rig")
local lk = require("lockstep")
local trail = require("survive.trail")
local usage = require("survive.usage")

local seed, stride = tonumber(arg[1]), tonumber(arg[2])

local DEEDS = {
  "error('a deed')", "error()", "error(setmetatable({}, { __tostring = error }))", "coroutine.yield()",
  -- Lua drops a finalizer that finds no room on the stack, which would look like a leak of ours.
  [[collectgarbage("stop")
    local _ <close> = setmetatable({}, { __close = function() collectgarbage("restart") end })
    local function dive() return dive() + 1 end
    dive()]],
  "rig.tensor:free()", "rig.input:free()", "rig.weight:free()", "rig.loss:free() rig.output:free()",
  "rig.weight.grad:free()", "for _, p in ipairs(rig.model:parameters()) do p:free() end",
  "for name in pairs(rig) do rig[name] = nil end collectgarbage() collectgarbage()",
  "lk.no_grad(function() rig.tensor:zero_() rig.weight:zero_() end)", "rig.tensor:mul_(rig.weight:sum())",
  "rig.loss:backward()", "rig.loss:backward({ retain_graph = true })", "rig.forward()", "rig.step()",
  "rig.model(rig.input):sum():backward()", "lk.autograd.grad(rig.loss, { rig.weight })",
  "lk.enable_grad(rig.step)", "coroutine.wrap(rig.step)()",
  "rig.optimizer:step()", "rig.optimizer:zero_grad()", "rig.optimizer:load_state_dict(rig.optimizer:state_dict())",
  "rig.weight.grad = nil", "rig.weight.grad = lk.ones_like(rig.weight)",
  "rig.kept = rig.weight.grad rig.model:zero_grad()",
  "rig.model:requires_grad_(false)", "rig.model:to('float64')", "rig.model:to('cpu:1')",
  "rig.model:load_state_dict(rig.model:state_dict())", "rig.model.last = lk.nn.Linear(3, 3)",
  "rig.tensor:retain_grad()", "for _ = 1, 20 do rig.weight:register_hook(function() end) end",
  "for _ = 1, 20 do rig.output:register_hook(function() end) end",
  "rig.ddp:sync()", "rig.guard = rig.ddp:no_sync()", "rig.guard = lk.no_grad()", "rig.guard = lk.autocast('bfloat16')",
  "rig.ddp:join(rig.step)", "rig.ddp:register_comm_hook('float16')", "rig.ddp:used_map() rig.ddp:buckets()",
  "rig.ddp:set_layout({ 'first.weight', 'last.bias' })", "rig.ddp = lk.nn.DDP(rig.model) collectgarbage()",
  "lk.dist.all_reduce(rig.tensor)", "lk.dist.all_gather(rig.tensor, { async = true })", "rig.save()",
  "lk.set_memory_limit(0, lk.dist.device())", "lk.empty_cache(lk.dist.device())",
}

--- These strike at no set place: the first from a finalizer, inside whatever allocates, and the second between two
--- instructions, as the shell does. Ranks would not agree on the moment.
local AMBUSHES = {
  finalizer = function(strike)
    local left = math.random(2)
    local function lay()
      setmetatable({}, {
        __gc = function()
          left = left - 1
          return left > 0 and lay() or left == 0 and pcall(strike)
        end,
      })
    end
    -- The next collection comes once the heap has grown by 1%, and some of that is used up here.
    collectgarbage("generational", 1)
    collectgarbage("step")
    lay()
    local _ = ("x"):rep(math.random(math.floor(collectgarbage("count") * 10)))
    return function()
      left = -1
      collectgarbage("generational", 20)
    end
  end,
  instruction = function(strike)
    debug.sethook(function()
      debug.sethook()
      strike()
    end, "", math.random(4000))
    return debug.sethook
  end,
}

local struck = {}

--- The rig's own state changes with every step, which would keep it from capture. So the step is hidden in a coroutine
--- in the registry.
local function captured(step)
  local unwatched = debug.getregistry
  local hidden = lk.capture(function()
    unwatched().step()
  end)
  return function()
    unwatched().step = coroutine.wrap(step)
    local _ <close> = setmetatable({}, { __close = function() unwatched().step = nil end })
    hidden()
  end
end

local function try(place, deed)
  local is_captured = lk.dist.device() ~= "cpu" and math.random(2) == 1
  local step_to_spoil, steps, rig = math.random(2), 0, nil
  local swallows, armed = math.random(2) == 1, true
  trail(("%s, in step %d: %s"):format(place, step_to_spoil, deed))
  local act = assert(load("local lk, rig = ... " .. deed))
  local function strike()
    armed, struck[place] = false, true
    return swallows and pcall(act, lk, rig) or not swallows and act(lk, rig)
  end
  rig = Rig.new(function(reached)
    if armed and reached == place and steps >= step_to_spoil then
      strike()
    end
  end, place:find("^communication") or math.random(4) == 1)
  local step, save = is_captured and captured(rig.step) or rig.step, place == "state_dict" and rig.save or type
  for _ = 1, is_captured and 5 or 3 do
    steps = steps + 1
    -- In a coroutine, so that a yield has somewhere to go, and a scope that is left open ends with it.
    local thread = coroutine.create(function()
      local _ <close> = AMBUSHES[place] and steps == step_to_spoil
        and setmetatable({}, { __close = AMBUSHES[place](strike) })
      step()
      save(rig)
    end)
    coroutine.resume(thread)
    if math.random(2) == 1 then
      coroutine.resume(thread)
    end
    coroutine.close(thread)
    for _, device in ipairs(usage.DEVICES) do
      lk.set_memory_limit(nil, device)
    end
    pcall(lk.synchronize) -- on a GPU, a failure may be reported later
  end
end

local function trained_weight()
  lk.manual_seed(0)
  local rig = Rig.new(type)
  rig.step()
  rig.step()
  return rig.weight:tolist()
end

local places = { table.unpack(Rig.PLACES) }
if lk.dist.world_size() == 1 then
  table.move({ "finalizer", "instruction" }, 1, 2, #places + 1, places)
end
local expected = trained_weight()
local bytes = usage.tensor_bytes()
lk.manual_seed(seed)
for index, place in ipairs(places) do
  for deed = 1 + (seed + index) % stride, #DEEDS, stride do
    try(place, DEEDS[deed])
  end
  assert(struck[place], "no step came to the " .. place)
end
for _ = 1, 300 // stride do
  local deeds = {}
  for i = 1, math.random(2, 4) do
    deeds[i] = ("pcall(function() %s end)"):format(DEEDS[math.random(#DEEDS)])
  end
  try(places[math.random(#places)], table.concat(deeds, " "))
end

trail("the end")
usage.collect() -- on a GPU, a wrapper that has gone keeps its last digests there until the next one is made
require("support.expect").equal(expected, trained_weight())
local left = usage.tensor_bytes() - bytes
assert(left == 0, ("%d bytes of tensors have leaked"):format(left))
