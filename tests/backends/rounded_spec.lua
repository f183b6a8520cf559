-- The bfloat16 copies of the weights that a GPU's optimizer keeps for autocast.
local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local job = require("support.job")
local lk = require("lockstep")
local process = require("support.process")
local target = require("support.target")
local nn, F, optim = lk.nn, lk.nn.functional, lk.optim

local on_cuda = gpu.spec_makers(it, pending)

--- The weights as a forward under autocast sees them must be the present ones, rounded.
local function expect_current(weight)
  local identity = lk.eye(weight:size(2), { device = weight.device })
  for _, with_grad in ipairs({ false, true }) do
    local _ <close> = not with_grad and lk.no_grad() or nil
    local seen = lk.autocast("bfloat16", F.linear, identity, weight)
    expect.equal(weight:detach():t():to("bfloat16"), seen:detach())
    if with_grad then
      lk.autograd.grad(seen:sum(), weight) -- so that the graph lets go of the copy
    end
  end
end

local function train(model, optimizer, x)
  optimizer:zero_grad()
  local loss = lk.autocast("bfloat16", model, x):float():square():mean()
  loss:backward()
  optimizer:step()
  return loss
end

--- The odd sizes leave the optimizer's kernel a remainder.
local function trained(make_optimizer)
  lk.manual_seed(3)
  local model, x = nn.Linear(7, 5):to(target.type), lk.randn({ 4, 7 }, { device = target.type, requires_grad = true })
  local optimizer = (make_optimizer or optim.AdamW)(model:parameters(), { lr = 0.1 })
  train(model, optimizer, x)
  return model, optimizer, x
end

describe("the weights under autocast #device", function()
  it("follow each kind of optimizer", function()
    local Sign = optim.Optimizer:extend("Sign", { lr = 1 })
    function Sign.update(_, parameter, gradient, _, group)
      parameter:sub_(gradient:sign(), { alpha = group.lr })
    end

    for _, make in ipairs({ optim.AdamW, optim.SGD, Sign }) do
      local model, optimizer, x = trained(make)
      for _ = 1, 3 do
        expect_current(model.weight)
        train(model, optimizer, x)
      end
    end
  end)

  local writes = {
    ["an op in place"] = function(model) model.weight:mul_(2) end,
    ["a write to a view"] = function(model) model.weight[2]:fill_(3) end,
    ["an assignment"] = function(model) model.weight[1] = 5 end,
    ["a write to a detached alias"] = function(model) model.weight:detach():add_(1) end,
    ["an initialiser"] = function(model) nn.init.normal_(model.weight) end,
    ["load_state_dict"] = function(model) model:load_state_dict(nn.Linear(7, 5):state_dict()) end,
    ["a move and back"] = function(model)
      model:to("float64").weight:neg_(); model:to("float32")
    end,
    ["another optimizer"] = function(model) optim.SGD(model:parameters(), { lr = 1 }):step() end,
  }
  for name, write in pairs(writes) do
    it("follow " .. name .. ", before a forward or before a step", function()
      local model, optimizer, x = trained()
      lk.no_grad(write, model)
      expect_current(model.weight)
      train(model, optimizer, x)
      lk.no_grad(write, model)
      optimizer:step()
      expect_current(model.weight)
    end)

    it("follow " .. name .. " between replays", function()
      capture.compare(function(wrap)
        local model, optimizer, x = trained()
        local step, losses = wrap(function() return train(model, optimizer, x:detach()) end), {}
        for i = 1, 8 do
          losses[i] = step()
          if i % 4 == 0 then
            lk.no_grad(write, model)
          end
          if i > 5 then
            expect_current(model.weight)
          end
        end
        return losses
      end)
    end)
  end

  it("follow a captured function that writes them after its step", function()
    local runs = capture.compare(function(wrap)
      local model, optimizer, x = trained()
      local step, losses = wrap(function()
        local loss = train(model, optimizer, x:detach())
        lk.no_grad(function() model.weight:mul_(1.5) end)
        return loss
      end), {}
      for i = 1, 6 do
        losses[i] = step()
        expect_current(model.weight)
      end
      return losses
    end)
    assert.equal(target.type == "cuda" and 2 or 6, runs)
  end)

  it("stay as a pending backward saved them, through steps and replays", function()
    for _, steps_before in ipairs({ 0, 1, 3 }) do
      local model, optimizer, x = trained()
      local step = lk.capture(function() train(model, optimizer, x:detach()) end)
      for _ = 1, steps_before do
        step()
      end
      local loss = lk.autocast("bfloat16", model, x):sum()
      local expected = lk.autograd.grad(loss, x, { retain_graph = true })[1]
      for _ = 1, 4 do
        step()
      end
      expect.equal(expected, lk.autograd.grad(loss, x)[1])
      expect_current(model.weight)
    end
  end)

  it("follow a collective and a checkpoint", function()
    local folder <close> = process.folder()
    local path = folder.path .. "/saved.safetensors"
    job.on_ranks(2, function()
      local dist = lk.dist
      lk.manual_seed(dist.rank())
      local model, x = nn.Linear(8, 8):to(dist.device()), lk.randn({ 4, 8 }, { device = dist.device() })
      local optimizer = optim.AdamW(model:parameters(), { lr = 0.1, per_rank = true })
      for _, write in ipairs({
        function() dist.broadcast(model.weight, { src = 0 }) end,
        function() dist.all_reduce(model.weight, { async = true }):wait() end,
        function() dist.save_checkpoint(path, { model = model, optimizer = optimizer }) end,
        function() dist.load_checkpoint(path, { model = model, optimizer = optimizer }) end,
      }) do
        train(model, optimizer, x)
        lk.no_grad(write)
        expect_current(model.weight)
      end
    end)
  end)

  it("stay as they were when a step is refused", function()
    job.on_ranks(1, function()
      local model = nn.Linear(8, 8):to(lk.dist.device())
      local ddp, x = nn.DDP(model), lk.randn({ 4, 8 }, { device = lk.dist.device() })
      local optimizer = optim.AdamW(model:parameters(), { lr = 0.1 })
      train(ddp, optimizer, x)
      expect.raises(function()
        train(ddp, optimizer, x * math.huge)
        lk.synchronize()
      end, "finite")
      expect_current(model.weight)
    end)
  end)

  on_cuda("count as live memory, only once they are trained so, and go with their optimizer", function()
    local function live()
      collectgarbage()
      collectgarbage()
      return lk.memory_stats("cuda").live
    end
    local model, x = nn.Linear(256, 64, { bias = false }):to("cuda"), lk.randn({ 1, 256 }, { device = "cuda" })
    local optimizer = optim.SGD(model:parameters(), { lr = 0.1 })
    local before = live()
    lk.no_grad(lk.autocast, "bfloat16", model, x)
    assert.equal(before, live())
    train(model, optimizer, x)
    optimizer:zero_grad()
    assert.equal(before + 2 * 256 * 64, live())
    optimizer = nil -- luacheck: ignore
    assert.equal(before, live())
  end)
end)
