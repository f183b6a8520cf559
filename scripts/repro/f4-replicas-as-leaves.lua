local lk = require "lockstep"
local nn, parallel = lk.nn, lk.nn.parallel

local function new_lstm(device)
  return nn.LSTM(3, 4, { batch_first = true }):to(device)
end

local function check(replicate)
  local devices = { lk.dist.device(), "cpu:1" }
  local lstm, batch = new_lstm(devices[1]), lk.randn({ 4, 5, 3 }, { device = devices[1] })
  local expected = lk.autograd.grad(lstm(batch):sum(), lstm:parameters())

  local replicas, shares = replicate(lstm, devices), parallel.scatter(batch, devices)
  local outputs = { (replicas[1](shares[1])), (replicas[2](shares[2])) }
  parallel.gather(outputs, devices[1]):sum():backward()
  for i, weight in ipairs(lstm:parameters()) do
    assert(lk.allclose(weight.grad, expected[i], { atol = 1e-5 }), "the second replica's gradient is lost")
  end
end

return lk.repro {
  title = "An LSTM's replicas are leaves, so their gradients never come home",
  source = "https://github.com/pytorch/pytorch/pull/33907",
  symptom = [[The model learns more slowly on two devices than on one. A replica's weights are new parameters that hold
    the same values, so backward stops at them, and the original learns from the first device's rows alone.]],
  fix = "nn.parallel.replicate, which DataParallel uses, makes a replica's weights by a differentiable broadcast.",
  ranks = 1,

  faulty = function()
    check(function(lstm, devices)
      local copy = new_lstm(devices[2])
      copy:load_state_dict(lstm:state_dict())
      return { lstm, copy }
    end)
  end,
  expect = "the second replica's gradient is lost",

  right = function()
    check(function(lstm, devices)
      local replicas = parallel.replicate(lstm, devices)
      for _, weight in ipairs(replicas[2]:parameters()) do
        assert(not weight.is_leaf, "a replica's weight is a leaf")
      end
      return replicas
    end)
  end,
}
