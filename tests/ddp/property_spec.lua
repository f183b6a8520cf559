-- Random models, bucket sizes and accumulation windows. Each rank also plays every rank on a copy that is not wrapped
-- and has no checkpoints, which is the one process that it must agree with.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local nn, optim = lk.nn, lk.optim

local SEEDS = tonumber(os.getenv("LOCKSTEP_PROPERTY_SEEDS")) or 8
local WIDTH = 3

local function random_model(seed, device)
  lk.manual_seed(seed)
  local model = nn.Module()
  model.layers = {}
  for i = 1, math.random(2, 6) do
    local layer = nn.Linear(WIDTH, WIDTH, { bias = math.random(3) > 1 })
    layer:to(math.random(4) == 1 and "float64" or "float32")
    local twin = model.layers[math.random(i + 2)]
    if twin and twin.weight.dtype == layer.weight.dtype then
      layer.weight = twin.weight
    end
    model.layers[i] = layer
  end
  function model:forward(x, route, checkpoint)
    for _, turn in ipairs(route) do
      if type(turn) == "table" then
        x = checkpoint(self, x, turn, checkpoint)
      else
        x = x + self.layers[turn](x:to(self.layers[turn].weight.dtype)):tanh():to("float32")
      end
    end
    return x
  end
  return model:to(device)
end

--- Layers by number, with checkpointed routes nested among them.
local function random_route(layers, uses_all)
  local function turns(depth)
    local route = {}
    for i = 1, math.random(3) do
      route[i] = depth < 2 and math.random(3) == 1 and turns(depth + 1) or math.random(layers)
    end
    return route
  end
  local route = turns(0)
  for layer = 1, uses_all and layers or 0 do
    table.insert(route, math.random(#route + 1), math.random(2) == 1 and layer or { layer })
  end
  return route
end

local function call(fn, ...) return fn(...) end

local function run_case(seed, rank, world, device)
  local model, reference = random_model(seed, device), random_model(seed, device)
  local finds_unused = math.random(3) > 1
  -- The reference gives every micro-batch one weight, which is also the mean over items if they are of one size.
  local average = math.random(2) == 1 and "items" or "ranks"
  local ddp = nn.DDP(model,
    { find_unused_parameters = finds_unused, bucket_cap_mb = math.random(0, 160) / 2 ^ 20, average = average })
  if math.random(4) == 1 then
    ddp:register_comm_hook(function(bucket) return lk.dist.all_reduce(bucket.buffer, { op = "avg", async = true }) end)
  end
  local opt = optim.SGD(model:parameters(), { lr = 0.1 })
  for step = 1, 4 do
    local ends_in_sync = math.random(4) == 1
    for player = 0, world - 1 do
      local window = math.random(ends_in_sync and 0 or 1, 3)
      for i = 1, window do
        local synced = i == window and not ends_in_sync
        local route = random_route(#model.layers, synced and not finds_unused)
        local x = lk.randn({ average == "ranks" and math.random(3) or 2, WIDTH }, { device = device });
        ((reference(x, route, call) ^ 2):mean() / world):backward()
        if player == rank then
          local _ <close> = not synced and ddp:no_sync() or nil;
          (ddp(x, route, lk.autograd.checkpoint) ^ 2):mean():backward()
        end
      end
    end
    if ends_in_sync then
      ddp:sync()
    end
    for i, parameter in ipairs(reference:parameters()) do
      local ok, problem = pcall(expect.close, parameter.grad, model:parameters()[i].grad, 1e-4)
      assert(ok, ("seed %d, step %d, parameter %d: %s"):format(seed, step, i, problem))
    end
    if math.random(3) > 1 then
      opt:step()
      opt:zero_grad()
      reference:load_state_dict(model:state_dict()) -- its own steps would compound the rounding
      reference:zero_grad()
    end
  end
end

describe("DDP on random models #device", function()
  for ranks = 1, 4 do
    it(("gives the gradients of one process on %d rank%s"):format(ranks, ranks > 1 and "s" or ""), function()
      job.on_ranks(ranks, function(rank, world, device)
        for seed = 1, SEEDS do
          run_case(1000 * world + seed, rank, world, device)
        end
      end, { timeout = 60 + SEEDS })
    end)
  end
end)
