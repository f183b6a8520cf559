local gpu = require("backends.gpu")
local process = require("support.process")

local _, on_simulator = gpu.spec_makers(it, pending)

describe("a step of the shipped GPT-2 124M, counted in the simulator #device #simulator", function()
  for ranks, name in ipairs({ "one rank", "two ranks" }) do
    on_simulator("keeps to its budget of launches, bytes and allocations on " .. name, function()
      local result = process.run({ process.lockstep, "scripts/bench/gpt_count.lua", "-n", ranks }, { timeout = 600 })
      assert.equal(0, result.status, result.output)
      assert.not_matches("warning", result.output)
      local launches, gigabytes, allocations = result.output:match(
        "a step: (%d+) launches, (%S+) GB .-, (%d+) cudaMalloc")
      assert(tonumber(launches) <= 400 and tonumber(gigabytes) <= 22, result.output)
      -- Twelve blocks make 147 products, and AdamW alone moves 3.5 GB, so a count that misses them fails.
      assert(tonumber(launches) > 147 and tonumber(gigabytes) > 3.5, result.output)
      assert.same({ "0", "0" }, { allocations, result.output:match("other lengths: (%d+) cudaMalloc") }, result.output)
    end)
  end
end)
