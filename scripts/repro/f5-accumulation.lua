local lk = require "lockstep"
local nn, F, dist = lk.nn, lk.nn.functional, lk.dist

-- Four iterations with no zeroing, one sample a rank, beside one process that has the whole batch.
local function check(iterate)
  lk.manual_seed(0)
  local device, own = dist.device(), dist.rank() + 1
  local ddp, reference = nn.DDP(nn.Linear(2, 1):to(device)), nn.Linear(2, 1):to(device)
  reference:load_state_dict(ddp:state_dict())
  lk.no_grad(ddp, lk.ones({ 2 }, { device = device })) -- this must change nothing

  for iteration = 1, 4 do
    local x, y = lk.randn({ 2, 2 }, { device = device }), lk.randn({ 2, 1 }, { device = device })
    local syncs = iteration % 2 == 0
    F.mse_loss(reference(x), y):backward()
    iterate(ddp, syncs, function(model) F.mse_loss(model(x[own]), y[own]):backward() end)
    local agrees = lk.allclose(ddp.module.weight.grad, reference.weight.grad, { atol = 1e-5 })
    assert(agrees or not syncs, "the accumulated gradient differs from one process's")
    assert(syncs or not agrees, "a local iteration was reduced")
  end
end

return lk.repro {
  title = "Accumulation averages only the last micro-batch",
  source = "https://github.com/pytorch/pytorch/pull/20351",
  symptom = [[Micro-batches go through ddp.module to save communication, and the last must then average all that has
    accumulated. Averaging that backward's own gradient, in a hook, leaves the earlier ones local.]],
  fix = "Send the last micro-batch through the wrapper, and the others through ddp.module or no_sync.",
  ranks = 2,

  faulty = function()
    check(function(ddp, syncs, backward)
      local hook = ddp.module.weight:register_hook(function(grad)
        return syncs and dist.all_reduce(grad:clone(), { op = "avg" }) or grad
      end)
      backward(ddp.module)
      hook:remove()
    end)
  end,
  expect = "the accumulated gradient differs from one process's",

  right = function()
    check(function(ddp, syncs, backward)
      backward(syncs and ddp or ddp.module)
    end)
    check(function(ddp, syncs, backward)
      if syncs then
        backward(ddp)
      else
        ddp:no_sync(backward, ddp)
      end
    end)
  end,
}
