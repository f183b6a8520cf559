-- Gradient penalties under DDP. scripts/fixtures/wgan_gp.py trains the same models in one PyTorch process.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

local ROWS, STEPS = 12, 3
local SHARES = { [2] = { { 6, 6 }, { 9, 3 } }, [3] = { { 4, 4, 4 }, { 2, 7, 3 } } }

local function pattern(shape, seed)
  local positions = lk.ones(shape, { dtype = "float64" }):flatten():cumsum(1)
  return (positions * positions * 0.37 + seed):sin():reshape(shape):to(dist.device())
end

local function fill(model, seed)
  local _ <close> = lk.no_grad()
  for i, parameter in ipairs(model:to(dist.device(), "float64"):parameters()) do
    parameter:copy_(pattern(parameter.shape, seed + i) * 0.5)
  end
  return model
end

local CRITICS = {
  perceptron = function()
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 4), nn.LeakyReLU(0.2), nn.Linear(4, 3), nn.LayerNorm(3),
      nn.Tanh(), nn.Linear(3, 1))
  end,
  convolutional = function()
    return nn.Sequential(nn.Conv2d(1, 2, 3, { padding = 1 }), nn.SyncBatchNorm(2), nn.LeakyReLU(0.2), nn.AvgPool2d(2),
      nn.Conv2d(2, 3, 2, { stride = 2, padding = 1 }), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(3, 1))
  end,
}

local function own(tensor, shares)
  return tensor:split(shares)[dist.rank() + 1]
end

local function penalty(critic, x)
  local score = critic(x:requires_grad_())
  local slope = lk.autograd.grad(score, x, { grad_outputs = lk.ones_like(score), create_graph = true })[1]
  return (slope:flatten(2):norm(2, 2) - 1):square():mean()
end

--- With `apart`, the penalty has a backward of its own.
local function train(make, shares, apart)
  local critic = nn.DDP(fill(make(), 10))
  local generator = nn.DDP(fill(nn.Sequential(nn.Linear(2, 16), nn.Tanh()), 20))
  local critic_optimizer = lk.optim.SGD(critic:parameters(), { lr = 0.02, momentum = 0.5 })
  local generator_optimizer = lk.optim.SGD(generator:parameters(), { lr = 0.02, momentum = 0.5 })
  for step = 1, STEPS do
    local real, noise = own(pattern({ ROWS, 1, 4, 4 }, step), shares), own(pattern({ ROWS, 2 }, step + 0.3), shares)
    local share = own(pattern({ ROWS, 1, 1, 1 }, step + 0.6), shares):abs()
    local fake = generator(noise):reshape({ -1, 1, 4, 4 })
    local term = 10 * penalty(critic, share * real + (1 - share) * fake:detach())
    critic_optimizer:zero_grad()
    if apart then
      term:backward()
    end
    local loss = critic(fake:detach()):mean() - critic(real):mean() + (apart and 0 or term)
    loss:backward()
    critic_optimizer:step()
    generator_optimizer:zero_grad()
    loss = -critic(fake):mean()
    loss:backward()
    generator_optimizer:step()
  end
  local weights = {}
  for i, parameter in ipairs(critic:parameters()) do
    weights[i] = parameter:flatten()
  end
  weights[#weights + 1] = generator:parameters()[2]
  return lk.cat(weights)
end

describe("a gradient penalty under DDP #device", function()
  local expected = require("lockstep.json").read("tests/fixtures/wgan_gp.json")

  for ranks = 2, 3 do
    it(("trains a WGAN-GP on %d ranks as one PyTorch process does"):format(ranks), function()
      local result = job.on_ranks(ranks, function()
        for name, make in lk.pairs(CRITICS) do
          for _, shares in ipairs(SHARES[ranks]) do
            expect.close(expected[name], train(make, shares, false), 1e-9)
            expect.close(expected[name], train(make, shares, true), 1e-9)
          end
        end
      end)
      assert.equal("", result.output)
    end)
  end

  it("raises no alarm on a Loader's uneven shares, with draws and dropout", function()
    local result = job.on_ranks(3, function(_, _, device)
      local model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Dropout(0.1), nn.ReLU(), nn.Linear(4, 1))
      local critic = nn.DDP(model:to(device))
      local optimizer = lk.optim.Adam(critic:parameters())
      local loader = lk.data.Loader({ pattern({ 11, 3 }, 1):float() }, { global_batch_size = 7 })
      for _ = 1, 2 do
        for real in loader:epoch() do
          local loss = penalty(critic, real + lk.rand_like(real)) * 10 - critic(real):mean()
          optimizer:zero_grad()
          loss:backward()
          optimizer:step()
        end
      end
    end)
    assert.equal("", result.output)
  end)

  it("weighs a mean that is both a term and the source of the gradient", function()
    job.on_ranks(2, function(_, _, device)
      local function gradient(wrap, x, labels)
        local model = fill(CRITICS.perceptron(), 10)
        local logits = lk.cat({ wrap(model)(x:requires_grad_()), x:sum({ 3, 4 }) }, 2)
        local loss = nn.functional.cross_entropy(logits, labels)
        local slope = lk.autograd.grad(loss, x, { create_graph = true })[1] * #x
        loss = loss + slope:square():mean()
        loss:backward()
        return model:parameters()[1].grad
      end
      local x, labels = pattern({ 4, 1, 4, 4 }, 1), lk.tensor({ 0, 1, 1, 0 }, { dtype = "int64", device = device })
      local whole = gradient(function(model) return model end, x:clone(), labels)
      expect.close(whole, gradient(nn.DDP, own(x, { 1, 3 }):clone(), own(labels, { 1, 3 })), 1e-12)
    end)
  end)

  it("refuses create_graph in a backward that averages, and goes on", function()
    job.on_ranks(2, function(rank)
      local model = fill(nn.Linear(2, 1), 1)
      local ddp, x = nn.DDP(model), pattern({ 2, 2 }, rank)
      expect.raises(function() ddp(x):square():mean():backward({ create_graph = true }) end, "lk.autograd.grad")
      ddp:no_sync(function() ddp(x):square():mean():backward({ create_graph = true }) end)
      expect.close({ 2 }, lk.autograd.grad(model.bias.grad, model.bias)[1])
      ddp(x):square():mean():backward()
      local both = lk.cat({ pattern({ 2, 2 }, 0), pattern({ 2, 2 }, 1) })
      expect.close(4 * model(both):mean(1), model.bias.grad)
    end)
  end)
end)
