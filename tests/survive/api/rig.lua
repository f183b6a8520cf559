-- A small training run, with a place for a hook wherever the library calls a script back.
local lk = require("lockstep")

local nn = lk.nn

local Rig = {}

Rig.PLACES = {
  "module hook", "forward", "function forward", "checkpoint", "output hook", "function backward", "recomputation",
  "parameter hook", "communication hook", "communication wait", "schedule", "state_dict",
}

local Net = nn.Module:extend("Net")

function Net:init(reach)
  self.first, self.norm, self.last, self.unused = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(1, 1)
  self.reach = reach
  self.double = lk.autograd.Function({
    name = "Double",
    forward = function(ctx, x)
      ctx:save_for_backward(x)
      reach("function forward", x)
      return x * 2
    end,
    backward = function(ctx, grad)
      reach("function backward", grad)
      return grad * 2 + ctx:saved_tensors() * 0
    end,
  })
end

function Net:forward(x)
  local runs, hidden = 0, self.norm(self.first(x))
  self.reach("forward", hidden)
  return lk.autograd.checkpoint(function(input)
    local output = self.last(input):tanh()
    runs = runs + 1
    self.reach(runs == 1 and "checkpoint" or "recomputation", output)
    return output * input
  end, self.double(hidden))
end

--- Calls on_reach(place), with the tensor at hand in `rig.tensor`. The "communication" places cost a Lua hook, which
--- takes the reducer off its usual path, and so are there only if `hooks_buckets`.
function Rig.new(on_reach, hooks_buckets)
  local rig = { input = (lk.randn({ 2, 3 }) + lk.dist.rank()):to(lk.dist.device()) }
  local function reach(place, tensor)
    rig.tensor = tensor or rig.tensor
    on_reach(place)
  end
  rig.model = Net(reach):to(lk.dist.device())
  rig.weight, rig.tensor = rig.model.last.weight, rig.input
  rig.ddp = nn.DDP(rig.model, { bucket_cap_mb = 0, find_unused_parameters = true })
  rig.optimizer = lk.optim.AdamW(rig.ddp:parameters())
  rig.schedule = lk.optim.lr_scheduler.LambdaLR(rig.optimizer, function(step)
    return step > 0 and reach("schedule") or 1
  end)
  rig.model.first:register_forward_hook(function(_, _, output)
    reach("module hook", output)
  end)
  rig.weight:register_hook(function(grad)
    reach("parameter hook", grad)
  end)
  if hooks_buckets then
    rig.ddp:register_comm_hook(function(bucket)
      local work = lk.dist.all_reduce(bucket.buffer, { op = "avg", async = true })
      reach("communication hook", bucket.buffer)
      return {
        wait = function()
          reach("communication wait", bucket.buffer)
          work:wait()
        end,
      }
    end)
  end

  function rig.forward()
    local output = rig.ddp(rig.input)
    output:register_hook(function(grad)
      reach("output hook", grad)
    end)
    rig.output, rig.loss = output, output:square():mean()
    return rig.loss
  end

  function rig.step()
    rig.forward():backward()
    rig.optimizer:step()
    rig.schedule:step()
    rig.optimizer:zero_grad()
  end

  function rig.save()
    local extra = { state_dict = function() return reach("state_dict") or {} end, load_state_dict = function() end }
    lk.dist.save_checkpoint("rig", { model = rig.ddp, optimizer = rig.optimizer, extra = extra })
  end

  return rig
end

return Rig
