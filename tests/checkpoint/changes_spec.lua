-- A script that has changed between saving and loading.
local adam = require("checkpoint.adam")
local expect = require("support.expect")
local job = require("support.job")
local process = require("support.process")
local target = require("support.target")
local written = require("optim.written")
local lk = require("lockstep")
local nn, optim, dist = lk.nn, lk.optim, lk.dist
local schedules = optim.lr_scheduler

local folder, path
setup(function()
  folder = process.folder()
  path = folder.path .. "/run"
end)
teardown(function()
  local _ <close> = folder
end)

local function refuses(given, ...)
  expect.raises(function()
    dist.load_checkpoint(path, given)
  end, "changes_spec.lua:", ...)
end

local function line()
  local layer = nn.Linear(1, 1, { bias = false })
  nn.init.zeros_(layer.weight)
  return layer:to(target.type)
end

describe("an optimizer's state in a checkpoint #device", function()
  local Net = nn.Module:extend("Net")
  function Net:init(names)
    for _, name in ipairs(names) do
      self[name] = line()
    end
  end

  local function step(run)
    run.optimizer:zero_grad()
    lk.sum(run.model.a.weight + 10 * run.model.b.weight - 3 * run.extra[1]):backward()
    run.optimizer:step()
    run.schedule:step()
    return { run.model.a.weight:item(), run.model.b.weight:item(), run.extra[1]:item() }
  end

  local arrangements = {
    ["one group"] = function(model, extra)
      return { extra[1], table.unpack(model:parameters()) }
    end,
    ["a group for each layer"] = function(model, extra)
      local groups = { { params = extra } }
      for name, layer in model:named_children() do
        groups[#groups + 1] = { params = { layer.weight }, lr = name == "a" and 0.2 or 0.01 }
      end
      return groups
    end,
  }
  for title, arrange in pairs(arrangements) do
    it("follows names when layers change places, with " .. title, function()
      for _, case in ipairs({ { optim.SGD, { lr = 0.1, momentum = 0.9 } }, { written.AdamW, { lr = 0.1 } } }) do
        local function new(names)
          local run = { model = Net(names), extra = { nn.Parameter(lk.zeros({ 1, 1 }, { device = target.type })) } }
          run.optimizer = case[1](arrange(run.model, run.extra), case[2])
          run.schedule = schedules.WarmupCosineLR(run.optimizer, 8)
          return run
        end
        local before, after = new({ "a", "b" }), new({ "b", "a" })
        step(before)
        dist.save_checkpoint(path, before)
        dist.load_checkpoint(path, after)
        for _ = 1, 2 do
          assert.same(step(before), step(after))
        end
      end
    end)
  end

  it("brings along a trained parameter that the script did not list", function()
    local function new(value, size)
      local model, gain = line(), nn.Parameter(lk.full({ size }, value, { device = target.type }))
      return { model = model, optimizer = optim.SGD({ model.weight, gain }) }, gain
    end
    dist.save_checkpoint(path, (new(7, 1)))
    local run, gain = new(0, 1)
    dist.load_checkpoint(path, run)
    assert.equal(7, gain:item())
    refuses(new(0, 2), "parameter 2 had shape [1], and now has [2]")
  end)

  it("is refused if it belongs to other parameters, or to other groups", function()
    local model = Net({ "a", "b", "c" })
    local a, b, c = model.a.weight, model.b.weight, model.c.weight
    dist.save_checkpoint(path, { model = model, optimizer = optim.SGD({ a, b }) })
    refuses({ model = model, optimizer = optim.SGD({ a, c }) }, "state for model.b.weight")
    dist.save_checkpoint(path, { model = model, optimizer = optim.SGD({ { params = { a, b } }, { params = { c } } }) })
    refuses({ model = model, optimizer = optim.SGD({ { params = { a, c } }, { params = { b } } }) }, "other members")
  end)
end)

describe("a setting that has changed since a checkpoint", function()
  local function new(settings, length, steps)
    local run = { model = line() }
    run.optimizer = optim.SGD(run.model:parameters(), settings)
    local parts = { schedules.LinearLR(run.optimizer, 0.5, 1, 2), schedules.CosineAnnealingLR(run.optimizer, length) }
    run.schedule = schedules.SequentialLR(run.optimizer, parts, { 2 })
    for _ = 1, steps do
      run.optimizer:step()
      run.schedule:step()
    end
    return run
  end

  it("is named for an optimizer or a schedule, unless only the live value differs", function()
    local run = new({ lr = 0.1 }, 10, 5)
    run.optimizer.param_groups[1].lr = 0.007
    dist.save_checkpoint(path, run)
    refuses(new({ lr = 0.01 }, 10, 0), "group 1 of 'optimizer' had lr = 0.1 and now has 0.01", '{ "optimizer" }')
    refuses(new({ lr = 0.1, momentum = 0.5 }, 20, 0), "momentum = 0 and now has 0.5", "T_max = 10 and now has 20")
    refuses({ schedule = new({ lr = 0.01 }, 10, 0).schedule }, "lr = 0.1 and now has 0.01")
    refuses({ optimizer = optim.Adam(line():parameters(), { lr = 0.1 }) }, "SGD and now has Adam")
    run = new({ lr = 0.1 }, 10, 1)
    dist.load_checkpoint(path, run)
    assert.equal(0.007, run.optimizer.param_groups[1].lr)
  end)

  it("is used with new_settings, as if the run had always had it", function()
    dist.save_checkpoint(path, new({ lr = 0.1 }, 10, 5))
    for _, case in ipairs({ { { lr = 0.01 }, 10 }, { { lr = 0.1, weight_decay = 0.5 }, 20 } }) do
      local run, expected = new(case[1], case[2], 0), new(case[1], case[2], 6)
      dist.load_checkpoint(path, run, { new_settings = { "optimizer", "schedule" } })
      run.schedule:step()
      assert.same(expected.schedule:state_dict(), run.schedule:state_dict())
      assert.equal(case[1].weight_decay or 0, run.optimizer.param_groups[1].weight_decay)
    end
  end)

  it("is not looked for in a group that was added during the run", function()
    local function with_late_group(steps)
      local run = new({ lr = 0.1 }, 10, steps)
      run.optimizer:add_param_group({ params = line():parameters(), lr = run.optimizer.param_groups[1].lr })
      return run
    end
    local before, after = with_late_group(5), with_late_group(0)
    dist.save_checkpoint(path, before)
    dist.load_checkpoint(path, after)
    assert.same(before.schedule:get_last_lr(), after.schedule:get_last_lr())
  end)

  it("is named for a model whose code reads it, and not if it only says how the model runs", function()
    local Attention = nn.Module:extend("Attention")
    function Attention:init(args)
      self.args, self.window, self.calls = args, args.window, 0
      self.activation, self.drop = nn[args.activation or "ReLU"](), nn.Dropout(args.dropout)
      self.conv, self.first, self.second = nn.Conv2d(1, 1, 1, { stride = args.stride }), line(), line()
      self.second.weight = args.tied and self.first.weight or self.second.weight
    end

    function Attention:forward(x)
      self.calls = self.calls + 1
      return x * self.args.heads * (self.window or 1) * (self.args.dropout or 1)
    end

    local model = Attention({ heads = 2, window = 4, steps = 10, dropout = 0.1 })
    model(1)
    dist.save_checkpoint(path, { model = model })
    for message, args in pairs({
      ["'model' had args.heads = 2 and now has 8"] = { heads = 8 },
      ["window = 4 and now has 5"] = { window = 5 },
      ["activation of 'model' had class = ReLU and now has Tanh"] = { activation = "Tanh" },
      ["conv of 'model' had stride"] = { stride = 2 },
      ["first.weight is second.weight"] = { tied = true },
    }) do
      refuses({ model = Attention(args) }, message, 'new_settings = { "model" }')
      dist.load_checkpoint(path, { model = Attention(args) }, { new_settings = true })
    end
    dist.load_checkpoint(path, { model = Attention({ heads = 2.0, window = 4, steps = 20, dropout = 0.2 }) })
  end)

  it("are compared even where only a function or a private field keeps them", function()
    local Block = nn.Module:extend("Block")
    function Block:init(heads, window, activation)
      self.split = function(x) return x:view(heads, -1) end
      self._window, self._made_at, self.activation = window, math.random(1 << 40), activation
    end

    function Block:forward(x)
      return self.activation(self.split(x)) * self._window * self._made_at
    end

    local relu, gelu = nn.functional.relu, nn.functional.gelu
    dist.save_checkpoint(path, { model = Block(2, 4, relu) })
    refuses({ model = Block(8, 4, relu) }, "heads = 2 and now has 8")
    refuses({ model = Block(2, 5, relu) }, "window = 4 and now has 5")
    refuses({ model = Block(2, 4, gelu) }, 'activation = "relu" and now has "gelu"')
    dist.load_checkpoint(path, { model = Block(2, 4, relu) })
  end)
end)

describe("tensors that are given to load_checkpoint #device", function()
  local function full(value, shape)
    return lk.full(shape or { 2 }, value, { device = target.type })
  end

  it("are filled in place, bare or in tables", function()
    local function new(value)
      return {
        temperature = nn.Parameter(full(value)),
        ema = { a = full(value + 1), nested = { full(value + 2, { 3, 2 }):t() }, count = value },
        step = value,
      }
    end
    local saved, given = new(5), new(0)
    saved.history, saved.lazy, saved.one, saved.other = full(1, { 3 }), { w = full(9) }, full(1), full(2)
    given.history, given.lazy, given.one = full(0, { 0 }), {}, full(0)
    given.other = given.one
    dist.save_checkpoint(path, saved)
    local temperature, a, nested = given.temperature, given.ema.a, given.ema.nested[1]
    local state = dist.load_checkpoint(path, given)
    expect.equal({ 5, 5 }, temperature)
    expect.equal({ 6, 6 }, a)
    expect.equal({ { 7, 7, 7 }, { 7, 7, 7 } }, nested)
    assert.is_true(temperature.requires_grad and rawequal(state.temperature, temperature) and rawequal(given.ema.a, a))
    assert.same({ 5, 5, 0 }, { given.ema.count, state.step, given.step })
    assert.same({ 3, 9, 1, 2 }, { #given.history, given.lazy.w[1]:item(), given.one[1]:item(), given.other[1]:item() })
  end)

  it("stay as they were if any does not fit", function()
    dist.save_checkpoint(path, { a = full(1), b = { full(1) } })
    local a = full(0)
    refuses({ a = a, b = { full(0, { 3 }) } }, "b.1 is float32 [3], but the file's is float32 [2]")
    refuses({ a = a, b = { full(0):long() } }, "b.1 is int64 [2]")
    refuses({ a = a, b = { full(0), full(0) } }, "the file has nothing for b.2")
    refuses({ a = a, b = full(0) }, "b is a tensor, but the file has a table")
    refuses({ a = a, c = nn.Parameter(full(0)) }, "has no 'c'")
    expect.equal({ 0, 0 }, a)
  end)
end)

describe("a checkpoint from release 0.1 #device", function()
  it("restores AdamW and its schedule as that release did, whatever the script's rate", function()
    job.on_ranks(2, function()
      local run = adam.new(0.5)
      local expected = dist.load_checkpoint("tests/checkpoint/fixtures/lockstep-0.1-adam.safetensors", run)
        .after_8_steps
      adam.advance(run, 5, 8)
      expect.close(expected.weight, run.model.module.weight, 1e-5)
      expect.close(expected.scale, run.scale, 1e-5)
      expect.close(expected.narrow, run.narrow, 2 ^ -7) -- it rounded at every step
    end)
  end)
end)
