-- Hostile calls to everything that scripts can call. The scripts in api/ say what each search does.
local effort = require("survive.effort")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local needs = require("support.needs")
local scratch = require("survive.scratch")
local target = require("support.target")

describe("no crash, leak or hang #device comes of", function()
  -- The searches need a second device, and nothing that they might find should be tried on a real card.
  local it = needs(it, pending, target.type == "cpu" or gpu.is_simulated, "needs the CPU or the simulator")

  it("hostile arguments to any function or method", function()
    effort.rounds(0.3, function(seed)
      local args = { seed, effort.is_long and 40 or 5, scratch.root .. "/docs" }
      local report = scratch.succeed(1, "api/fuzz", { args = args, device = target.type, timeout = 900 }).stdout
      -- The walk has got into a part that loads on demand, a method, an object that a call made, and another module.
      expect.contains(report, "lk.optim.lr_scheduler.StepLR: worked", "lockstep.Tensor:sum: worked",
        "DDP:buckets: worked", ":compare_set: ", '("lockstep.json").encode: worked')
    end)
  end)

  for ranks = 1, 2 do
    it(("hooks that raise, yield or re-enter, on %d ranks"):format(ranks), function()
      effort.rounds(0.05, function(seed)
        local stride = effort.is_long and 1 or 8
        scratch.succeed(ranks, "api/reentry",
          { args = { seed, stride }, device = target.type, flags = { "--timeout", 60 } })
      end)
    end)
  end
end)
