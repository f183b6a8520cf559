-- A seeded mixture of calls, in which the ranks fall out of step with one another in every way that they may.
local job = require("support.job")
local lk = require("lockstep")
local dist = lk.dist

local STEPS = require("support.process").under_tsan and 100 or 400

local function mixture(rank, world)
  local groups = { dist.group.WORLD, dist.new_group({ 0, 1 }), dist.new_group({ 1, world - 1 }) }
  local pending = {}
  local function finish_oldest()
    local call = table.remove(pending, 1)
    assert.is_true(call.work:wait():eq(call.expected):all())
  end

  math.randomseed(tonumber(arg[1]))
  for step = 1, STEPS do
    local group, kind = groups[math.random(#groups)], math.random(4)
    local count = math.random(3) == 1 and math.random(200000) or math.random(50)
    local delay, waits = math.random(40), math.random(3)
    local members = group:ranks()
    local first, last = members[1], members[#members]
    local t, options = lk.full({ count }, step + rank), { group = group, async = true }
    if group:rank() >= 0 then
      lk.sleep(delay == rank + 1 and 0.002 or 0)
      local call
      if kind == 1 then
        options.op = "max"
        call = { work = dist.all_reduce(t, options), expected = step + last }
      elseif kind == 2 then
        options.src = last
        call = { work = dist.broadcast(t, options), expected = step + last }
      elseif kind == 3 then
        call = { work = dist.all_gather(lk.full({ count * rank }, step), options), expected = step }
      elseif rank == first or rank == last then
        local move = rank == first and dist.send or dist.recv
        call = { work = move(t, first + last - rank, options), expected = step + first }
      end
      pending[#pending + 1] = call
    end
    while waits == 1 and #pending > rank do
      finish_oldest()
    end
  end
  while #pending > 0 do
    finish_oldest()
  end
end

describe("interleaved async calls on several groups", function()
  for seed, thread in ipairs({ "0", "1", "0", "1" }) do
    it(("give the right values with seed %d and LOCKSTEP_COMM_THREAD=%s"):format(seed, thread), function()
      job.on_ranks(2 + (seed + 1) // 2, mixture, { args = { seed }, env = { LOCKSTEP_COMM_THREAD = thread } })
    end)
  end
end)
