-- What the layers for images launch on a GPU, by the simulator's counting mode.
local gpu = require("backends.gpu")
local json = require("lockstep.json")
local process = require("support.process")

local _, on_simulator = gpu.spec_makers(it, pending)

--- Prints the launches of a model's forward and backward by kernel. Hooks mark where its backward begins and ends.
local SCRIPT = [[
package.path = "scripts/bench/?.lua;" .. package.path
local counts, json, lk = require("counts"), require("lockstep.json"), require("lockstep")
local nn, format = lk.nn, { memory_format = arg[1] }
local model = (%s):to("cuda", format)
local function launches()
  local by_kernel = {}
  for name, row in pairs(counts.take().rows) do
    by_kernel[name] = row.launches
  end
  return by_kernel
end
local x = lk.empty({ 16, 64, 56, 56 }, { device = "cuda", dtype = "bfloat16" }):to(format):requires_grad_()
local forward, backward
for _ = 1, 2 do -- The first step has the self-checks.
  model:zero_grad()
  local input = x:relu()
  counts.take()
  local y = lk.autocast("bfloat16", model, input)
  forward = launches()
  local result = y:relu()
  y:register_hook(function() counts.take() end)
  input:register_hook(function() backward = launches() end)
  result:sum():backward()
end
print(json.encode({ forward, backward }))
]]

local function launches(model, format)
  local folder <close> = process.folder()
  local result = process.run({ process.lockstep, folder.write("s.lua", SCRIPT:format(model)), format },
    { env = { LOCKSTEP_SIM_COUNT = folder.path .. "/counts" } })
  assert.equal(0, result.status, result.output)
  return json.decode(result.stdout)
end

describe("a step on bfloat16 images #device #simulator", function()
  for _, format in ipairs({ "contiguous_format", "channels_last" }) do
    on_simulator("takes three launches each way for a BatchNorm in " .. format, function()
      local each_way = { channel_sums = 2, channel_affine = 1 }
      assert.same({ each_way, each_way }, launches("nn.BatchNorm2d(64)", format))
    end)

    on_simulator("copies nothing but the filters' casts in a residual block in " .. format, function()
      local counted = launches([[nn.Sequential(require("resnet")(64, { 1 })[1][4], nn.MaxPool2d(3, 2, 1),
        nn.AdaptiveAvgPool2d(2))]], format)
      assert.same({ 4, 4 }, { counted[1].copy, counted[2].copy })
    end)
  end
end)
