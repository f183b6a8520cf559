local expect = require("support.expect")
local json = require("lockstep.json")
local lk = require("lockstep")
local lr_scheduler = lk.optim.lr_scheduler

local function optimizer()
  local function group(lr)
    return { params = { lk.zeros({ 1 }, { requires_grad = true }) }, lr = lr }
  end
  return lk.optim.SGD({ group(0.1), group(0.03) })
end

local function make(opt, description)
  local name, arguments, options = description[1], { table.unpack(description[2]) }, description[3]
  if name == "SequentialLR" or name == "ChainedScheduler" then
    arguments[1] = {}
    for i, part in ipairs(description[2][1]) do
      arguments[1][i] = make(opt, part)
    end
  end
  if name ~= "ChainedScheduler" then
    table.insert(arguments, 1, opt)
  end
  arguments[#arguments + 1] = next(options) and options
  return lr_scheduler[name](table.unpack(arguments))
end

local function rates(schedule, steps)
  local found, groups = {}, schedule.optimizer.param_groups
  for step = 1, steps do
    found[step] = schedule:get_last_lr()
    assert.same({ groups[1].lr, groups[2].lr }, found[step])
    schedule.optimizer:step()
    schedule:step()
  end
  return found
end

describe("a schedule", function()
  for _, case in ipairs(json.read("tests/optim/schedules.json")) do
    it("gives PyTorch's rates, and resumes at any step: " .. json.encode(case.schedule), function()
      local whole = rates(make(optimizer(), case.schedule), #case.rates)
      expect.close(case.rates, whole, 1e-16)
      for done = 0, #whole - 1 do
        local first, second = make(optimizer(), case.schedule), make(optimizer(), case.schedule)
        rates(first, done)
        second:load_state_dict(first:state_dict())
        assert.same({ table.unpack(whole, done + 1) }, rates(second, #whole - done))
      end
    end)
  end

  it("takes a function, or one for each group", function()
    local function inverse(step)
      return 1 / (step + 1)
    end
    expect.close({ { 0.1, 0.03 }, { 0.05, 0.015 } }, rates(lr_scheduler.LambdaLR(optimizer(), inverse), 2))
    expect.close({ { 0.1, 0 }, { 0.05, 0.03 } }, rates(lr_scheduler.LambdaLR(optimizer(), { inverse, math.abs }), 2))
  end)

  it("takes its settings in order or by name", function()
    local function sequence(opt)
      local parts = { lr_scheduler.ConstantLR(opt, 0.5, 9), lr_scheduler.LambdaLR(opt, { lr_lambda = math.abs }) }
      return lr_scheduler.SequentialLR(opt, { schedulers = parts, milestones = { 1 } })
    end
    expect.close({ { 0.1, 0.03 }, { 0.05, 0.015 } }, rates(lr_scheduler.StepLR(optimizer(), 1, 0.5), 2))
    expect.close({ { 0.05, 0.015 }, { 0, 0 }, { 0.1, 0.03 } }, rates(sequence(optimizer()), 3))
  end)

  it("warms up, falls along a cosine and stays down", function()
    local schedule = lr_scheduler.WarmupCosineLR(optimizer(), 5, { warmup_steps = 2, end_factor = 0.2 })
    expect.close({ 0.05, 0.1, 0.1, 0.08, 0.04, 0.02, 0.02 }, lk.tensor(rates(schedule, 7)):select(2, 1))
  end)

  it("keeps the initial rates in the optimizer's state", function()
    local first, second = optimizer(), optimizer()
    rates(lr_scheduler.ExponentialLR(first, 0.5), 3)
    second:load_state_dict(first:state_dict())
    assert.same({ 0.1, 0.03 }, lr_scheduler.ExponentialLR(second, 0.5).base_lrs)
  end)

  it("refuses bad settings", function()
    local opt = optimizer()
    local part = lr_scheduler.StepLR(opt, 2)
    for message, call in pairs({
      ["step_size must be a positive integer, got nil"] = { "StepLR", opt },
      ["did you mean 'gamma'"] = { "StepLR", opt, 2, { gama = 1 } },
      ["must be an optimizer"] = { "LinearLR", {} },
      ["start_factor must be a number above 0"] = { "LinearLR", opt, { start_factor = 0 } },
      ["the function's result must be"] = { "LambdaLR", opt, math.log },
      ["there are 3 functions"] = { "LambdaLR", opt, { math.abs, math.abs, math.abs } },
      ["a rising list of step counts, 1 for"] = { "SequentialLR", opt, { part, part }, {} },
      ["another optimizer"] = { "SequentialLR", optimizer(), { part }, {} },
    }) do
      expect.raises(function()
        lr_scheduler[call[1]](table.unpack(call, 2))
      end, message)
    end
  end)

  it("refuses another's state", function()
    local opt = optimizer()
    local schedule = lr_scheduler.StepLR(opt, 2)
    expect.raises(function()
      schedule:load_state_dict(lr_scheduler.LinearLR(optimizer()):state_dict())
    end, "that of a LinearLR, not of a StepLR")
  end)

  local function first_rates(schedule, steps)
    return lk.tensor(rates(schedule, steps), { dtype = "float64" }):select(2, 1)
  end

  it("keeps a change that the script makes to a rate under a warm-up and cosine, also when resumed", function()
    local function new()
      return lr_scheduler.WarmupCosineLR(optimizer(), 5, { warmup_steps = 2, end_factor = 0.2 })
    end
    local schedule, resumed = new(), new()
    rates(schedule, 2)
    schedule.optimizer.param_groups[1].lr = 0.01
    resumed:load_state_dict(schedule:state_dict())
    for _, each in ipairs({ schedule, resumed }) do
      each:step()
      expect.close({ 0.008, 0.024 }, each:get_last_lr())
      expect.close({ 0.008, 0.004, 0.002, 0.002 }, first_rates(each, 4))
    end
  end)

  it("keeps a rate that is set after the cosine has reached 0, and lets a resumed run be longer", function()
    local schedule, longer = lr_scheduler.WarmupCosineLR(optimizer(), 2), lr_scheduler.WarmupCosineLR(optimizer(), 4)
    rates(schedule, 2)
    longer:load_state_dict(schedule:state_dict())
    expect.close({ 0.05, 0.05 - 0.05 * math.sqrt(0.5), 0 }, first_rates(longer, 3))
    schedule.optimizer.param_groups[1].lr = 0.01
    schedule:step()
    schedule:step()
    expect.close({ 0.01, 0 }, schedule:get_last_lr())
  end)

  it("multiplies a warm-up and cosine by another schedule, in either order", function()
    for _, order in ipairs({ { 1, 2 }, { 2, 1 } }) do
      local opt = optimizer()
      local parts = { lr_scheduler.WarmupCosineLR(opt, 4, { warmup_steps = 2 }), lr_scheduler.ExponentialLR(opt, 0.5) }
      local chain = lr_scheduler.ChainedScheduler({ parts[order[1]], parts[order[2]] })
      expect.close({ 0.05, 0.05, 0.025, 0.00625, 0 }, first_rates(chain, 5))
    end
  end)

  it("takes in a group that is added later", function()
    local function halves(step)
      return 0.5 ^ step
    end
    for _, case in ipairs({
      { { 0.5, 0.5, 0.25 }, "StepLR", 2, 0.5 },
      { { 2 / 3, 1 / 3, 2 / 3 - math.sqrt(1 / 3) }, "CosineAnnealingLR", 6 },
      { { 0.75, 0.25, 0 }, "WarmupCosineLR", 4, { warmup_steps = 1 } },
      { { 0.75, 1, 1 }, "WarmupCosineLR", 8, { warmup_steps = 4 } },
      { { 0.25, 0.125, 0.0625 }, "LambdaLR", halves },
      { { 1, 1, 1 }, "LambdaLR", { halves, halves } },
    }) do
      local opt, found = optimizer(), {}
      local schedule = lr_scheduler[case[2]](opt, table.unpack(case, 3))
      rates(schedule, case[2] == "CosineAnnealingLR" and 2 or 1)
      opt:add_param_group({ params = lk.zeros({ 1 }, { requires_grad = true }), lr = 1 })
      for step = 1, 3 do
        schedule:step()
        found[step] = schedule:get_last_lr()[3]
      end
      expect.close(case[1], found)
    end
  end)
end)
