-- The optimizers, schedules and averages that load on first use. scripts/fixtures/training.py gives PyTorch's results.
local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local json = require("lockstep.json")
local lk = require("lockstep")
local process = require("support.process")
local target = require("support.target")
local nn, F, optim, dist = lk.nn, lk.nn.functional, lk.optim, lk.dist
local lr_scheduler, swa_utils = optim.lr_scheduler, optim.swa_utils

local function pattern(shape, phase)
  return (lk.arange(0, lk.empty(shape):numel()):double() ^ 2 + phase):sin():view(shape):to(target.type)
end

local checks = {}

--- Halfway, a new optimizer takes over from the first one's state.
function checks.train(expected, name, options)
  local parameters = {}
  for i, shape in ipairs({ { 2, 3 }, { 4, 2 }, table.unpack(name == "Muon" and {} or { { 3 }, {}, { 2, 2, 2 } }) }) do
    parameters[i] = nn.Parameter(pattern(shape, 1))
  end
  local optimizer = optim[name](parameters, options)
  for step = 1, 6 do
    for _, parameter in ipairs(parameters) do
      parameter.grad = pattern(parameter.shape, step) + parameter:detach() / 2
    end
    optimizer:step()
    if step == 3 then
      local state = optimizer:state_dict()
      optimizer = optim[name](parameters)
      optimizer:load_state_dict(state)
    end
  end
  local is_rounded_apart = name == "Muon" and target.type == "cuda" -- its bfloat16 products are rounded before a sum
  for i, parameter in ipairs(parameters) do
    expect.close(expected[i], parameter, is_rounded_apart and 5e-3 or 1e-12)
  end
end

local function two_groups()
  local function group(lr)
    return { params = { lk.zeros({ 1 }, { requires_grad = true }) }, lr = lr }
  end
  return optim.Adam({ group(0.1), group(0.03) })
end

--- After every step, a new schedule on a new optimizer takes over.
function checks.settings(expected, name, options, arguments)
  local make = name == "SWALR" and swa_utils.SWALR or lr_scheduler[name]
  local schedule = make(two_groups(), options)
  for step = 1, 14 do
    schedule:step(arguments[step])
    local state = schedule:state_dict()
    schedule = make(two_groups(), options)
    schedule:load_state_dict(state)
    for i, group in ipairs(schedule.optimizer.param_groups) do
      expect.close(expected[step][i], { group.lr, table.unpack(group.betas) }, 1e-14)
    end
  end
end

function checks.average(expected, decay, use_buffers)
  local function own(averaged, current, count)
    return averaged:lerp(current, decay and 1 - decay or 1 / (count:double() + 1))
  end
  local built_in = decay and swa_utils.get_ema_multi_avg_fn(decay) or swa_utils.get_swa_multi_avg_fn()
  local for_one = decay and swa_utils.get_ema_avg_fn(decay) or swa_utils.get_swa_avg_fn()
  for _, options in ipairs({
    { multi_avg_fn = decay and built_in or nil },
    { avg_fn = own },
    { multi_avg_fn = function(...) built_in(...) end },
    { avg_fn = function(...) return for_one(...) end },
  }) do
    options.use_buffers = use_buffers
    local model = nn.BatchNorm1d(2):to("float64", target.type)
    local averaged = swa_utils.AveragedModel(model, options)
    for step = 1, 4 do
      for _, tensor in ipairs({ model.weight, model.bias, model.running_mean }) do
        tensor:detach():copy_(pattern({ 2 }, step))
      end
      averaged:update_parameters(model)
    end
    local state = averaged:state_dict()
    for name, values in pairs(expected) do
      expect.close(values, state[name], 1e-7) -- PyTorch's plain mean has a float32 weight
      state[name] = nil
    end
    assert.same({}, state)
  end
end

describe("agrees with PyTorch #device", function()
  for _, case in ipairs(json.read("tests/optim/rare.json")) do
    it(case.call .. json.encode(case.arguments), function()
      checks[case.call](case.result, table.unpack(case.arguments))
    end)
  end
end)

describe("Lion #device", function()
  it("follows its paper, as worked out by hand", function()
    local weight = nn.Parameter(lk.tensor({ 1, 1 }, { device = target.type }))
    local opt = optim.Lion({ weight }, { lr = 0.1, betas = { 0.75, 0.5 }, weight_decay = 1 })
    -- The means are { 2, -2 } after one step, so the second mixes to { 0.25, 0.25 }, and the third to { -1, 1.5 }.
    for _, row in ipairs({ { 4, -4, 0.8, 1 }, { -5, 7, 0.62, 0.8 }, { 0.5, -1.5, 0.658, 0.62 } }) do
      weight.grad = lk.tensor({ row[1], row[2] }, { device = target.type })
      opt:step()
      expect.close({ row[3], row[4] }, weight)
    end
  end)

  it("follows the same rule on Lua numbers, through a state dict and a changing rate", function()
    for _, options in ipairs({ {}, { betas = { 0.5, 0.8 }, weight_decay = 0.3 }, { betas = { 0, 1 } } }) do
      local weight = nn.Parameter(pattern({ 12 }, 1))
      local opt, betas = optim.Lion({ weight }, options), options.betas or { 0.9, 0.99 }
      local expected, means = weight:tolist(), {}
      for step = 1, 10 do
        weight.grad = pattern({ 12 }, step) * pattern({ 12 }, 3 * step):gt(-0.5) -- with some zeros, which have no sign
        local lr = 0.1 / step
        for i, gradient in ipairs(weight.grad:tolist()) do
          local mix = betas[1] * (means[i] or 0) + (1 - betas[1]) * gradient
          local sign = mix > 0 and 1 or mix < 0 and -1 or 0
          expected[i] = expected[i] - lr * (sign + (options.weight_decay or 0) * expected[i])
          means[i] = betas[2] * (means[i] or 0) + (1 - betas[2]) * gradient
        end
        opt.param_groups[1].lr = lr
        opt:step()
        local state = opt:state_dict()
        opt = optim.Lion({ weight })
        opt:load_state_dict(state)
      end
      expect.close(expected, weight, 1e-12)
    end
  end)
end)

describe("a slip", function()
  it("is named", function()
    local parameters = nn.Linear(2, 2):parameters()
    expect.raises(function() optim.Muon(parameters) end, "Muon: parameter bias has shape [2]", "optim.AdamW")
    expect.raises(function() optim.Lion(parameters, { betas = { 0.9 } }) end, "betas must be two numbers")
    expect.raises(function() optim.Adafactor(parameters, { eps = 1e-3 }) end, "{ false, 1e-3 }")
    local opt = optim.SGD(parameters, { lr = 1 })
    local plateau = lr_scheduler.ReduceLROnPlateau(opt)
    expect.raises(function() plateau:step() end, "the argument of step must be a number", "validation loss")
    expect.raises(function() lr_scheduler.ChainedScheduler({ plateau }) end, "cannot be a part")
    expect.raises(function() lr_scheduler.OneCycleLR(opt, { 1, 2 }, 5) end, "max_lr has 2 entries")
    expect.raises(function() lr_scheduler.OneCycleLR(optim.Adafactor(parameters), 1, 5) end, "cycle_momentum = false")
    local cycle = lr_scheduler.OneCycleLR(opt, 1, 2)
    cycle:step()
    cycle:step()
    expect.raises(function() cycle:step() end, "its 2 steps are over")
    local averaged = swa_utils.AveragedModel(nn.Linear(2, 2))
    expect.raises(function() averaged:update_parameters(nn.Linear(1, 2)) end, "weight has shape [2, 2] in the average")
  end)
end)

describe("an average #device", function()
  it("of 16-bit weights keeps the updates that are too small for them", function()
    local model = nn.Linear(1, 1, { dtype = "bfloat16", device = target.type })
    nn.init.ones_(model.weight)
    local ema = swa_utils.AveragedModel(model, { avg_fn = swa_utils.get_ema_avg_fn(0.999) })
    ema:update_parameters(model)
    nn.init.constant_(model.weight, 2)
    for _ = 1, 100 do
      ema:update_parameters(model)
    end
    expect.close({ { 2 - 0.999 ^ 100 } }, ema.module.weight, 2 ^ -8)
  end)

  it("gets batch statistics of its own from update_bn", function()
    local averaged = swa_utils.AveragedModel(nn.BatchNorm1d(1):to(target.type)):eval()
    local loader = lk.data.Loader({ lk.tensor({ { 0 }, { 2 }, { 4 }, { 8 } }), lk.zeros(4) }, { batch_size = 2 })
    swa_utils.update_bn(loader, averaged, target.type)
    local norm = averaged.module
    assert.same({ 3.5, 5, 0.1, false },
      { norm.running_mean:item(), norm.running_var:item(), norm.momentum, norm.training })
  end)
end)

describe("on two ranks #device", function()
  it("each optimizer and an average train as one process does, and resume from a checkpoint", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run.safetensors"
    job.on_ranks(2, function(rank, _, device)
      local x, y = (lk.arange(0, 18):double() * 0.7):sin():view({ 6, 3 }):to(device), (lk.arange(0, 6) % 2):to(device)
      local function start(name, wrap)
        lk.manual_seed(1)
        local model = nn.Sequential(nn.Linear(3, 5, { bias = false }), nn.Tanh(), nn.Linear(5, 2, { bias = false }))
        model = wrap(model:to(device, "float64"))
        local opt = optim[name](model:parameters(), { lr = 0.05 })
        local ema = swa_utils.AveragedModel(model, { multi_avg_fn = swa_utils.get_ema_multi_avg_fn(0.5) })
        return { model = model, opt = opt, ema = ema, schedule = lr_scheduler.CosineAnnealingWarmRestarts(opt, 3) }
      end
      local function train(run, steps, first, count)
        for _ = 1, steps do
          F.cross_entropy(run.model(x:narrow(1, first, count)), y:narrow(1, first, count)):backward()
          run.opt:step()
          run.opt:zero_grad()
          run.schedule:step()
          run.ema:update_parameters(run.model)
        end
        return run
      end
      for _, name in ipairs({ "RMSprop", "Lion", "Adafactor", "Muon" }) do
        local alone = train(start(name, function(model) return model end), 5, 1, 6)
        dist.save_checkpoint(path, train(start(name, nn.DDP), 2, 1 + 2 * rank, 2 + 2 * rank))
        local run = start(name, nn.DDP)
        dist.load_checkpoint(path, run)
        train(run, 3, 1 + 2 * rank, 2 + 2 * rank)
        expect.close(alone.ema(x), run.ema(x), 1e-9)
        assert.equal(5, run.ema.n_averaged:item())
      end
    end)
  end)

  it("ReduceLROnPlateau judges the mean, and keeps its history under new settings", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/run.safetensors"
    job.on_ranks(2, function(rank, _, device)
      local function start(factor)
        local opt = optim.SGD({ nn.Parameter(lk.ones(1, { device = device })) }, { lr = 1 })
        return { opt = opt, schedule = lr_scheduler.ReduceLROnPlateau(opt, { patience = 1, factor = factor }) }
      end
      local run, rates = start(0.5), {}
      dist.save_checkpoint(path, run)
      dist.load_checkpoint(path, run)
      -- Rank 0's loss always falls, and rank 1's always rises.
      for i, losses in ipairs({ { 9, 1 }, { 6, 2 }, { 5, 4 }, { 4, 5 }, { 3, 6 } }) do
        run.schedule:step(lk.tensor(losses[rank + 1], { device = device }))
        rates[i] = run.schedule:get_last_lr()[1]
      end
      assert.same({ 1, 1, 1, 0.5, 0.5 }, rates)
      dist.save_checkpoint(path, run)
      run = start(0.25)
      expect.raises(function() dist.load_checkpoint(path, run) end, "factor = 0.5")
      dist.load_checkpoint(path, run, { new_settings = { "schedule" } })
      assert.equal(0.25, run.opt.param_groups[1].lr)
      run.schedule:step(4.5)
      assert.equal(0.0625, run.opt.param_groups[1].lr)
    end)
  end)
end)

describe("in lk.capture #device", function()
  local on_cuda = gpu.spec_makers(it, pending)

  for _, name in ipairs({ "RMSprop", "Lion", "Adafactor", "Muon", "AdamW" }) do
    on_cuda(name .. " and an average are replayed", function()
      local runs = capture.compare(function(wrap)
        local model = capture.model("cuda")
        local opt = optim[name]({ model[1].weight, model[3].weight })
        local schedule = name == "AdamW" and lr_scheduler.OneCycleLR(opt, 0.1, 6)
        local average = swa_utils.AveragedModel(model)
        local step = wrap(function(x, y)
          model:zero_grad()
          F.cross_entropy(model(x), y):backward()
          opt:step()
          if schedule then
            schedule:step()
          end
          average:update_parameters(model)
        end)
        for i = 1, 6 do
          step(capture.batch(i, "cuda"))
        end
        return average:state_dict()
      end)
      assert.equal(2, runs)
    end)
  end
end)
