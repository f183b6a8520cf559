local cases = require("optim.cases")
local compare = require("ops.harness.compare")
local expect = require("support.expect")
local fixtures = require("ops.harness.fixtures")
local layouts = require("ops.harness.layouts")
local lk = require("lockstep")
local observe = require("ops.harness.observe")
local target = require("support.target")

local optim = lk.optim

local function parameter(values, layout)
  local leaf = layouts[layout or "dense"](values:detach():to(target.type))
  leaf.requires_grad = true
  return leaf
end

--- The twin of `train` in scripts/fixtures/reference.py. The second parameter misses steps, and the rate changes.
local function train(optimizer, parameters, first_step, last_step)
  for step = first_step, last_step do
    optimizer:zero_grad()
    for _, trained in ipairs(step % 3 == 1 and { parameters[1] } or parameters) do
      (trained + step):sin():sum():backward()
    end
    optimizer:step()
    if step == 4 then
      optimizer.param_groups[1].lr = optimizer.param_groups[1].lr / 2
    end
  end
end

local function start(case, tensors, layout)
  local parameters = { parameter(tensors[1], layout), parameter(tensors[2], layout) }
  return optim[case.op](parameters, case.arguments[1]), parameters
end

local usual_threads = lk.get_num_threads()
teardown(function()
  lk.set_num_threads(usual_threads)
end)

describe("optimizers agree with torch.optim #device", function()
  local expected = fixtures.read("optimizers")

  local function check(case, parameters)
    local records = { observe.record("y1", parameters[1]), observe.record("y2", parameters[2]) }
    compare.records(expected[case.title], fixtures.digest(records))
  end

  setup(function()
    lk.set_num_threads(2)
  end)

  for _, layout in ipairs({ "dense", "transposed" }) do
    it(("on %s parameters"):format(layout), function()
      compare.each(cases, function(case)
        local optimizer, parameters = start(case, observe.tensors(case), layout)
        train(optimizer, parameters, 1, 6)
        check(case, parameters)
      end)
    end)
  end

  it("when resumed from a state_dict, which carries the changed rate and shares nothing once loaded", function()
    compare.each(cases, function(case)
      local original, parameters = start(case, observe.tensors(case))
      train(original, parameters, 1, 4)
      local resumed, copies = start(case, parameters)
      resumed:load_state_dict(original:state_dict())
      train(original, parameters, 5, 6)
      train(resumed, copies, 5, 6)
      check(case, copies)
    end)
  end)
end)

describe("an optimizer #device", function()
  local function ones(dtype)
    return parameter(lk.ones({ 2 }, { dtype = dtype }))
  end

  it("gives each group its own settings", function()
    local a, b = ones(), ones()
    local optimizer = optim.SGD({ { params = { a } }, { params = { b }, lr = 0.25 } }, { lr = 0.5 })
    lk.sum(a + b):backward()
    optimizer:step()
    expect.equal({ 0.5, 0.5 }, a)
    expect.equal({ 0.75, 0.75 }, b)
  end)

  it("makes gradients nil in zero_grad, and then changes nothing", function()
    local a = ones()
    local optimizer = optim.AdamW({ a }, { lr = 0.5, weight_decay = 0.5 })
    a:sum():backward()
    optimizer:zero_grad()
    assert.is_nil(a.grad)
    optimizer:step()
    expect.equal({ 1, 1 }, a)
  end)

  it("leaves the gradient as it was", function()
    local a = ones()
    local optimizer = optim.SGD({ a }, { lr = 0.5, momentum = 0.9, nesterov = true, weight_decay = 1 })
    a:sum():backward()
    optimizer:step()
    optimizer:step()
    expect.equal({ 1, 1 }, a.grad)
  end)

  it("invalidates a graph that saved the old weights", function()
    local a = ones()
    local loss = a:square():sum()
    loss:backward({ retain_graph = true })
    optim.SGD({ a }, { lr = 0.5 }):step()
    expect.raises(function() loss:backward() end, "in place")
  end)

  it("gives state to the parameter of the same name, when layers have changed places", function()
    local Net = lk.nn.Module:extend("Net")
    function Net:init(first, second)
      self[first] = lk.nn.Linear(1, 1, { bias = false })
      self[second] = lk.nn.Linear(1, 1, { bias = false })
    end

    local saved, resumed = Net("a", "b"):to(target.type), Net("b", "a"):to(target.type)
    local optimizer = optim.SGD(saved:parameters(), { momentum = 0.9 })
    lk.sum(saved.a.weight + 10 * saved.b.weight):backward()
    optimizer:step()
    local other = optim.SGD(resumed:parameters(), { momentum = 0.9 })
    other:load_state_dict(optimizer:state_dict())
    local state = other:state_dict()
    assert.same({ "b.weight", "a.weight" }, state.param_groups[1].param_names)
    assert.same({ 10, 1 }, { state.state[1].momentum_buffer:item(), state.state[2].momentum_buffer:item() })
  end)

  it("takes 8,000 groups with work in proportion to their number", function()
    local function work(count)
      local groups, ticks = {}, 0
      for i = 1, count do
        groups[i] = { params = lk.ones({ 1 }, { requires_grad = true }) }
      end
      local thread = coroutine.create(function()
        local optimizer = optim.SGD(groups)
        local schedule = optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer:step()
        schedule:step()
        optimizer:load_state_dict(optimizer:state_dict())
      end)
      debug.sethook(thread, function() ticks = ticks + 1 end, "", 1000)
      assert(coroutine.resume(thread))
      return ticks
    end
    local few = work(500)
    assert.is_true(few > 0 and work(8000) < 20 * few)
  end)
end)

describe("an optimizer refuses", function()
  local weight = lk.ones({ 2 }, { requires_grad = true })

  it("settings that PyTorch refuses", function()
    expect.raises(function() optim.SGD({ weight }, { lr = -1 }) end, "lr", "-1")
    expect.raises(function() optim.SGD({ weight }, { lr = 1, momentum = -0.5 }) end, "momentum", "-0.5")
    expect.raises(function() optim.SGD({ weight }, { lr = 1, nesterov = true }) end, "momentum")
    expect.raises(function() optim.Adam({ weight }, { betas = { 0.9, 1 } }) end, "betas")
    expect.raises(function() optim.Adam({ weight }, { eps = -1 }) end, "eps", "-1")
    expect.raises(function() optim.AdamW({ weight }, { weight_decay = 0 / 0 }) end, "weight_decay")
  end)

  it("an unknown option, and suggests the nearest", function()
    expect.raises(function() optim.AdamW({ weight }, { weight_dekay = 0 }) end, "weight_dekay", "weight_decay")
  end)

  it("parameters that it could not train", function()
    expect.raises(function() optim.SGD({ weight, weight * 2 }, { lr = 1 }) end, "parameter 2", "leaf")
    expect.raises(function() optim.SGD({ lk.arange(2) }, { lr = 1 }) end, "int64")
    expect.raises(function() optim.SGD({}, { lr = 1 }) end, "parameters")
  end)

  it("state of another shape", function()
    local trained = optim.Adam({ weight })
    weight:sum():backward()
    trained:step()
    local other = optim.Adam({ lk.ones({ 3 }, { requires_grad = true }) })
    expect.raises(function() other:load_state_dict(trained:state_dict()) end, "[2]", "[3]")
  end)
end)
