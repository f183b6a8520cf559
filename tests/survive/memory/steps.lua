-- lockstep steps.lua POOL SPELL FIRST STRIDE STARVED_RANK: trains a new model again and again, and each time refuses
-- memory a little later in its first two steps. The part of a step that fails is done again, after which the weights
-- must be those of a run in which nothing failed. shortage.lua explains POOL and SPELL.
local expect = require("support.expect")
local lk = require("lockstep")
local trail = require("survive.trail")
local usage = require("survive.usage")

local dist, nn, F = lk.dist, lk.nn, lk.nn.functional
local pool, spell, first, stride, starved = arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4]), tonumber(arg[5])

local begin_shortage, end_shortage = require("survive.memory.shortage")(pool, spell)

local Halve = lk.autograd.Function({
  name = "Halve",
  forward = function(_, x) return x / 2 end,
  backward = function(_, grad) return grad / 2 end,
})

local Net = nn.Module:extend("Net")

function Net:init()
  self.embedding, self.convolution, self.batch_norm = nn.Embedding(5, 4), nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)
  self.norm, self.head, self.unused = nn.LayerNorm(4), nn.Linear(24, 5), nn.Linear(2, 2)
end

function Net:forward(tokens)
  local x = self.batch_norm(self.convolution(self.embedding(tokens):unsqueeze(2)))
  x = lk.autograd.checkpoint(function(y)
    return F.dropout(F.scaled_dot_product_attention(self.norm(y), y, y), 0.25)
  end, x)
  x:register_hook(function(grad) return grad * 2 end)
  return self.head(Halve(F.gelu(x)):flatten(2))
end

lk.manual_seed(dist.rank())
local tokens, labels = lk.randint(0, 5, { 2, 3 }), lk.randint(0, 5, { 2 })

--- Returns the weights, and whether the shortage was felt.
local function train(position)
  lk.manual_seed(1)
  local ddp = nn.DDP(Net(), { bucket_cap_mb = 1e-4, find_unused_parameters = true })
  local parameters, step, failures = ddp:parameters(), 0, 0
  local optimizer = lk.optim.AdamW(parameters, { lr = 0.1 })
  local parts = {
    function()
      optimizer:zero_grad()
      lk.manual_seed(step)
      F.cross_entropy(ddp(tokens), labels):backward()
    end,
    function()
      nn.utils.clip_grad_norm_(parameters, 1e6)
    end,
    function()
      optimizer:step()
    end,
  }
  lk.empty_cache()
  if position and dist.rank() == starved then
    begin_shortage(position)
  end
  while step < 3 do
    step = step + 1
    for part = 1, #parts do
      local worked, problem = pcall(parts[part])
      if not worked then
        failures = failures + 1 + end_shortage()
        if not tostring(problem):find("memory") then
          print(dist.rank() == starved and "UNNAMED CAUSE" or "") -- a peer may only know that it is out of step
          error(problem, 0)
        end
        parts[part]()
      end
    end
    failures = failures + (step == 2 and end_shortage() or 0)
  end
  local weights = {}
  for i, parameter in ipairs(parameters) do
    weights[i] = parameter:tolist()
  end
  return weights, failures > 0
end

local expected = train()
local bytes = usage.tensor_bytes()
for position = first, math.maxinteger, stride do
  trail(position)
  local weights, was_felt = train(position)
  -- A backward that fails records no order, so the buckets may differ for a step, and with them the rounding.
  local same, difference = pcall(expect.close, expected, weights, 1e-6)
  assert(same, "WRONG WEIGHTS: " .. tostring(difference))
  if dist.all_reduce(lk.tensor(was_felt and 1 or 0)):item() == 0 then
    break
  end
end
local left = usage.tensor_bytes() - bytes
assert(left == 0, ("LEAK: %d bytes of tensors"):format(left))
