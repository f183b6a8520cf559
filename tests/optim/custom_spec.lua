local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")
local written = require("optim.written")

local nn, optim, dist = lk.nn, lk.optim, lk.dist
local Sign = written.Sign

local function new_model(device)
  lk.manual_seed(0)
  return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)):to(device or target.type)
end

local function batch(step, device)
  return (lk.arange(0, 6):reshape({ 2, 3 }) + step):sin():to(device or target.type)
end

local function step(model, optimizer, x)
  optimizer:zero_grad()
  model(x):square():mean():backward()
  optimizer:step()
end

local function weights(model)
  local flat = {}
  for i, parameter in ipairs(model:parameters()) do
    flat[i] = parameter:detach():flatten()
  end
  return lk.cat(flat)
end

describe("an optimizer of the script's own #device", function()
  it("gives the built-in AdamW's weights, with groups, a schedule, a late group and a resume", function()
    local function train(class)
      local model = new_model()
      local function build()
        return class({ { params = { model[1].weight } }, { params = model[1].bias, lr = 0.2 } }, { lr = 0.05 })
      end
      local optimizer = build()
      local schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
      for i = 1, 6 do
        step(model, optimizer, batch(i))
        schedule:step()
        if i == 2 then
          local saved, position = optimizer:state_dict(), schedule:state_dict()
          step(model, optimizer, batch(0)) -- the saved state must not follow
          optimizer = build()
          schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
          optimizer:load_state_dict(saved)
          schedule:load_state_dict(position)
        elseif i == 3 then
          optimizer:add_param_group({ params = model[3]:parameters(), betas = { 0.5, 0.9 } })
        end
      end
      return weights(model)
    end
    expect.close(train(optim.AdamW), train(written.AdamW), 1e-5)
  end)

  it("can be extended again, and saves what it keeps in its own fields", function()
    local Counted = Sign:extend("Counted", { clip = false })
    function Counted:update(parameter, gradient, state, group)
      assert.same({ false, 0.9, 2 }, { lk.is_grad_enabled(), group.beta, group.clip })
      self.calls = (self.calls or 0) + 1
      Counted.super.update(self, parameter, gradient, state, group)
    end

    local model = new_model()
    local first, second = Counted(model:parameters(), { clip = 2 }), Counted(model:parameters(), { clip = 2 })
    step(model, first, batch(1))
    second:load_state_dict(first:state_dict())
    assert.equal(4, second.calls)
  end)

  it("gives one process's weights on two ranks, is held to reduced gradients, and catches up in join", function()
    job.on_ranks(2, function(rank, _, device)
      local ddp, alone = nn.DDP(new_model(device)), new_model(device)
      local optimizer, reference = written.AdamW(ddp:parameters()), written.AdamW(alone:parameters())
      for i = 1, 3 do
        step(ddp, optimizer, batch(i, device):narrow(1, rank + 1, 1))
        step(alone, reference, batch(i, device))
      end
      expect.close(weights(alone), weights(ddp), 1e-6)

      expect.raises(function()
        ddp:no_sync(function() step(ddp, optimizer, batch(rank, device)) end)
      end, "0.weight was never reduced")
      optimizer:zero_grad()

      local function uneven()
        for i = 1, 1 + 2 * rank do
          step(ddp, optimizer, batch(i + rank, device))
        end
      end
      ddp:join(uneven, { optimizer = optimizer })
      step(ddp, optimizer, batch(rank, device))
      assert.equal(7, optimizer:state_dict().state[1].step)
      local all = dist.all_gather_object(weights(ddp):tolist())
      assert.same(all[1], all[2])
      expect.raises(function() ddp:join(uneven) end, "give it to join")
    end)
  end)

  it("is named when its settings or its updates differ between the ranks, and not if that is declared", function()
    job.on_ranks(2, function(rank, _, device)
      local Noisy = Sign:extend("Noisy")
      function Noisy.update(_, parameter)
        parameter:add_(rank)
      end

      local function train(class, options)
        local ddp = nn.DDP(new_model(device))
        local optimizer = class(ddp:parameters(), options)
        for i = 1, 3 do
          step(ddp, optimizer, batch(i + rank, device))
        end
        lk.synchronize(device)
        dist.barrier()
      end
      expect.raises(function() train(written.AdamW, { betas = { 0.5 + rank / 4, 0.9 } }) end, "betas")
      expect.raises(function() train(Noisy) end, "0.weight")
      train(Noisy, { per_rank = true })
    end)
  end)

  it("changes no weight and no state tensor after a NaN on one rank", function()
    job.on_ranks(2, function(rank, _, device)
      for _, case in ipairs({ { written.AdamW, 1 }, { Sign, 1, true }, { Sign, 1 }, { Sign, 0 } }) do
        local ddp = nn.DDP(new_model(device), { check_finite = case[3] })
        local optimizer = case[1](ddp:parameters(), { lr = 0.1 })
        for i = 1, case[2] do
          step(ddp, optimizer, batch(i + rank, device))
        end
        local before, state = weights(ddp), optimizer:state_dict().state[1]
        assert.has_error(function()
          step(ddp, optimizer, batch(rank == 1 and 0 / 0 or 0, device))
          lk.synchronize(device)
        end)
        expect.equal(before, weights(ddp))
        local after = optimizer:state_dict().state[1]
        assert.same(state.mean and state.mean:tolist(), after.mean and after.mean:tolist())
      end
    end)
  end)

  it("gives the same bits under capture, and is replayed when its update allows that", function()
    for _, case in ipairs({
      { class = Sign, is_replayed = true },
      { class = Sign, dtype = "bfloat16", is_replayed = true },
      { class = optim.SGD, dtype = "bfloat16", is_replayed = true },
      { class = Sign, schedule = "after" },
      { class = Sign, schedule = "before" },
      { class = written.AdamW },
    }) do
      local function train(wrap)
        local model, calls = new_model():to(case.dtype or "float32"), {}
        local optimizer = case.class(model:parameters(), { lr = 0.01 })
        local schedule, when = optim.lr_scheduler.StepLR(optimizer, 4, 0.5), case.schedule
        setmetatable(calls, { __name = "lockstep.Unwatched" })
        local run = wrap(function(x)
          calls[#calls + 1] = true
          local _ = when == "before" and schedule:step()
          step(model, optimizer, x)
          local _ = when == "after" and schedule:step()
        end)
        for i = 1, 9 do
          run(batch(i):to(case.dtype or "float32"))
        end
        return weights(model), #calls
      end
      local expected, found, calls = train(function(fn) return fn end), train(lk.capture)
      expect.equal(expected, found)
      if case.is_replayed and target.type == "cuda" then
        assert.is_true(calls <= 3)
      end
    end
  end)

  it("is left as it was by a trial step", function()
    for _, class in ipairs({ written.AdamW, optim.AdamW }) do
      local function train(tries)
        local model = new_model()
        local optimizer = class(model:parameters(), { lr = 0.1 })
        step(model, optimizer, batch(1))
        if tries then
          local before = weights(model)
          local kept = new_model()
          kept:load_state_dict(model:state_dict())
          local _ <close> = require("lockstep.optim.trial")(optimizer)
          assert.is_false(lk.equal(before, weights(model)))
          model:load_state_dict(kept:state_dict())
        end
        step(model, optimizer, batch(2))
        return weights(model)
      end
      expect.equal(train(false), train(true))
    end
  end)
end)

describe("optim.Optimizer:extend", function()
  it("names each slip", function()
    local params = { lk.ones({ 2 }, { requires_grad = true }) }
    for message, slip in pairs({
      ["call it on a class, with a colon"] = function() optim.Optimizer.extend("A", {}) end,
      ["the settings are given by name"] = function() optim.Optimizer:extend("A", { 0.1 }) end,
      ["the default of f must be a number"] = function() optim.Optimizer:extend("A", { f = print }) end,
      ["uses the name 'params' itself"] = function() optim.Optimizer:extend("A", { params = 1 }) end,
      ["the class defines no update"] = function() optim.Optimizer:extend("A")(params) end,
      ["this is the base class"] = function() optim.Optimizer(params) end,
      ["did you mean 'beta'"] = function() Sign(params, { betas = 0.9 }) end,
      ["beta must be a number"] = function() Sign(params, { beta = "high" }) end,
      ["lr must be a finite number"] = function() Sign(params, { lr = -1 }) end,
      ["lr belongs to a group"] = function() Sign(params).lr = 1 end,
      ["is listed twice"] = function() Sign({ params[1], params[1] }) end,
      ["the state is for shape [2], but parameter 1 has shape [3]"] = function()
        Sign({ lk.ones({ 3 }, { requires_grad = true }) }):load_state_dict(Sign(params):state_dict())
      end,
      ["no setting called lr"] = function()
        local Free = optim.Optimizer:extend("Free")
        Free.update = Sign.update
        optim.lr_scheduler.StepLR(Free(params), 1)
      end,
    }) do
      expect.raises(slip, "custom_spec.lua:", message)
    end
  end)
end)
