local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local written = require("optim.written")

local optim = lk.optim

local function parameter(values, dtype)
  return lk.nn.Parameter(values:to(dtype):to(target.type):clone())
end

local OPTIMIZERS = {
  { optim.SGD, { lr = 1e-4 } },
  { optim.SGD, { lr = 1e-4, momentum = 0.9, weight_decay = 0.1 } },
  { optim.Adam, { lr = 1e-4 } },
  { optim.AdamW, { lr = 1e-4 } },
  { written.AdamW, { lr = 1e-4 } },
}

describe("a 16-bit parameter #device", function()
  it("falls from 1 to about -0.005 in 1,000 AdamW steps of 0.001", function()
    local weight = parameter(lk.ones({ 1 }), "bfloat16")
    local optimizer = optim.AdamW({ weight }, { lr = 1e-3 })
    weight.grad = lk.ones_like(weight)
    for _ = 1, 1000 do
      optimizer:step()
    end
    assert.near(101 * (1 - 1e-5) ^ 1000 - 100, weight:item(), 1e-4)
  end)

  for _, dtype in ipairs({ "float16", "bfloat16" }) do
    it(("of %s holds the rounded weights of a float32 run, in any layout and after a resume"):format(dtype), function()
      lk.manual_seed(3)
      local start = lk.randn({ 7, 301 }):to(dtype) -- whole blocks and packs, and a tail
      for _, case in ipairs(OPTIMIZERS) do
        local wide, dense = parameter(start, "float32"), parameter(start, dtype)
        local strided = lk.nn.Parameter(start:t():contiguous():to(target.type):t())
        local unaligned = lk.nn.Parameter(lk.cat({ start[1], start:flatten() }):to(target.type):narrow(1, 302, 2107)
          :view({ 7, 301 }))
        local all = { wide, dense, strided, unaligned }
        local optimizer = case[1](all, case[2])
        for step = 1, 6 do
          local gradient = (lk.randn(start.shape) * (step == 1 and 2 ^ -14 or 1)):to(dtype) -- a square of 0 in float16
          for _, each in ipairs(all) do
            each.grad = gradient:to(each.dtype):to(target.type)
          end
          optimizer:step()
          if step == 3 then
            local saved = optimizer:state_dict()
            optimizer = case[1](all, case[2])
            optimizer:load_state_dict(saved)
          end
        end
        for place = 2, #all do
          assert.is_true(lk.equal(wide:to(dtype), all[place]))
          local state = optimizer:state_dict().state[place]
          assert.is_true(lk.equal(wide, state.master_weights or state["lockstep.master_weights"]))
        end
      end
    end)
  end

  it("starts from what the script has written, and goes on adding small steps to the other elements", function()
    for _, make in ipairs({ optim.SGD, written.Sign }) do
      local weight = parameter(lk.ones({ 2 }), "bfloat16")
      local optimizer = make({ weight }, { lr = 2 ^ -10 })
      weight.grad = lk.ones_like(weight)
      for step = 1, 16 do
        optimizer:step()
        weight:detach():clamp_(-8, 8) -- a write that changes nothing
        if step == 8 then
          weight:detach()[2]:fill_(0.25)
        end
      end
      expect.equal({ 1 - 2 ^ -6, 0.25 - 2 ^ -7 }, weight)
    end
  end)

  it("may be converted between steps", function()
    for _, make in ipairs({ optim.SGD, written.Sign }) do
      local layer = lk.nn.Linear(1, 1, { bias = false }):to(target.type)
      lk.nn.init.ones_(layer.weight)
      local optimizer = make(layer:parameters(), { lr = 0.125 })
      for _, dtype in ipairs({ "bfloat16", "float32", "float16", "bfloat16" }) do
        layer:to(dtype).weight.grad = lk.ones_like(layer.weight)
        optimizer:step()
      end
      assert.equal(0.5, layer.weight:item())
    end
  end)
end)
