-- A gradient penalty through the layers for images, against finite differences of the penalty itself.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local target = require("support.target")
local nn = lk.nn

local function penalty(model, x)
  x = x:detach():requires_grad_()
  local slope = lk.autograd.grad(model(x):sin():sum(), { x }, { create_graph = true })[1]
  return slope:square():sum(), x
end

--- Compares the penalty's gradients with its change along one random direction for each tensor.
local function check(model, x)
  model:to("float64", target.type)
  local loss, input = penalty(model, x)
  loss:backward()
  for i, leaf in ipairs({ input, table.unpack(model:parameters()) }) do
    local direction, values = lk.randn_like(leaf) * 1e-6, {}
    for _, step in ipairs({ 1, -2, 1 }) do
      leaf:detach():add_(direction * step)
      values[#values + 1] = penalty(model, x):item()
    end
    local measured, computed = (values[1] - values[2]) / 2, (leaf.grad * direction):sum():item()
    assert(math.abs(measured - computed) < 1e-5 * math.abs(measured) + 1e-13 * loss:item(),
      ("tensor %d: %g, but finite differences give %g"):format(i, computed, measured))
  end
end

local function critic()
  return nn.Sequential(nn.Conv2d(2, 4, 2, { groups = 2, padding = 1 }), nn.Tanh(), nn.BatchNorm2d(4),
    nn.MaxPool2d(2, 1), nn.ConvTranspose2d(4, 3, 2, 2), nn.Tanh(), nn.AvgPool2d(3, 2, 1))
end

describe("second derivatives #device", function()
  local function random(...)
    return lk.randn({ ... }, { dtype = "float64", device = target.type })
  end

  before_each(function()
    lk.manual_seed(1)
  end)

  it("pass through convolution, BatchNorm and pooling, in training and evaluation, in either format", function()
    for _, format in ipairs({ "contiguous_format", "channels_last" }) do
      check(critic():to({ memory_format = format }), random(2, 2, 3, 3))
      check(critic():to({ memory_format = format }):eval(), random(2, 2, 3, 3))
    end
  end)

  it("pass through convolutions along one and three axes", function()
    check(nn.Sequential(nn.Conv1d(2, 3, 2, 2), nn.Tanh(), nn.ConvTranspose1d(3, 2, 3, 2, 1, 1)), random(2, 2, 6))
    check(nn.Sequential(nn.ConvTranspose3d(2, 2, 2), nn.Tanh(), nn.Conv3d(2, 1, 2, 2, 1)), random(1, 2, 2, 1, 2))
  end)

  it("pass through SyncBatchNorm as through one process's BatchNorm", function()
    job.on_ranks(2, function(rank, _, device)
      local function build()
        lk.manual_seed(1)
        return critic():to("float64", device)
      end
      local alone, shared = build(), nn.SyncBatchNorm.convert_sync_batchnorm(build())
      local x = lk.randn({ 3, 2, 3, 3 }, { dtype = "float64", device = device })
      penalty(alone, x):backward()
      penalty(shared, x:split({ 1, 2 })[rank + 1]):backward()
      for i, parameter in ipairs(shared:parameters()) do
        lk.dist.all_reduce(parameter.grad)
        expect.close(alone:parameters()[i].grad, parameter.grad, 1e-9)
      end
    end)
  end)
end)
