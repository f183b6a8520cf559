-- Values and gradients against PyTorch's are in tests/ops/cases/recurrent.lua.
local expect = require("support.expect")
local lk = require("lockstep")
local nn = lk.nn

describe("LSTM and GRU", function()
  it("have PyTorch's parameters, in its order, drawn from its range", function()
    local names = {}
    lk.manual_seed(1)
    for name, weight in nn.GRU(5, 16, 2, { bidirectional = true, bias = false }):named_parameters() do
      names[#names + 1] = ("%s %dx%d"):format(name, table.unpack(weight.shape))
      expect.close(0.245, weight:abs():max(), 0.005)
    end
    assert.same({
      "weight_ih_l0 48x5", "weight_hh_l0 48x16", "weight_ih_l0_reverse 48x5", "weight_hh_l0_reverse 48x16",
      "weight_ih_l1 48x32", "weight_hh_l1 48x16", "weight_ih_l1_reverse 48x32", "weight_hh_l1_reverse 48x16",
    }, names)
    assert.equal("LSTM(1, 2, batch_first = true)", tostring(nn.LSTM(1, 2, { batch_first = true })))
  end)

  it("carry on from a state, given as arguments or as a list", function()
    local lstm, x = nn.LSTM(2, 3, 2), lk.randn({ 5, 4, 2 })
    local _, h, c = lstm(x:narrow(1, 1, 2))
    local rest, expected = x:narrow(1, 3, 3), lstm(x):narrow(1, 3, 3)
    expect.close(expected, (lstm(rest, h, c)))
    expect.close(expected, (lstm(rest, { h, c })))
  end)

  it("drop out between layers, in training only", function()
    local gru, x = nn.GRU(2, 8, { num_layers = 2, dropout = 0.5 }), lk.randn({ 3, 4, 2 })
    assert.is_false(lk.equal(gru(x), (gru(x))))
    assert.is_true(gru(x):ne(0):all())
    assert.is_true(lk.equal(gru:eval()(x), (gru(x))))
  end)

  it("refuse a wrong input or state", function()
    local lstm, x, h = nn.LSTM(2, 3), lk.ones({ 5, 4, 2 }), lk.ones({ 1, 4, 3 })
    expect.raises(function() lstm(h) end, "LSTM: expected shape [time, batch, 2] or [time, 2], got [1, 4, 3]")
    expect.raises(function() lstm(x, h) end, "c must be a tensor, got nil")
    expect.raises(function() lstm(x, h, h[1]) end, "expected c of shape [1, 4, 3], got [4, 3]")
    expect.raises(function() lstm(x, h:double(), h) end, "h is float64")
    expect.raises(function() nn.GRU(2, 3)(x, h, h) end, "only h")
    expect.raises(function() nn.LSTM(2, 3, { layers = 2 }) end, "unknown option 'layers'")
  end)

  it("take time linear in the length of the sequence for backward", function()
    local lstm = nn.LSTM(4, 16)
    local function seconds(length)
      local least = math.huge
      for _ = 1, 3 do
        local loss, start = lstm(lk.ones({ length, 8, 4 })):sum(), os.clock()
        loss:backward()
        least = math.min(least, os.clock() - start)
      end
      return least
    end
    local threads = lk.get_num_threads()
    finally(function() lk.set_num_threads(threads) end)
    lk.set_num_threads(1)
    assert.is_true(seconds(1600) < 16 * 5 * seconds(100)) -- a quadratic one would take 16 × 16 times as long
  end)
end)
