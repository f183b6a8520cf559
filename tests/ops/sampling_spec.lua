-- What turns a vocabulary's logits into a token, on rows as long as GPT-2's.
local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")

local VOCABULARY = 50257

local function on_device(values, dtype)
  return lk.tensor(values, { dtype = dtype, device = target.type })
end

--- The positions, from 0, in stable order by Lua's own sort.
local function order_of(values, descending)
  local order = {}
  for i = 1, #values do
    order[i] = i - 1
  end
  table.sort(order, function(i, j)
    local a, b = values[i + 1], values[j + 1]
    return a == b and i < j or a ~= b and (a > b) == descending
  end)
  return order
end

before_each(function()
  lk.manual_seed(0)
end)

describe("sorting #device", function()
  it("is stable at every length and k, where runs and buffers end", function()
    for _, length in ipairs({ 1, 8, 9, 32, 33, 64, 97, 257, VOCABULARY }) do
      local x = lk.randint(0, length // 3 + 2, { length > 1000 and 1 or 3, length }):float():to(target.type)
      local descending = length % 2 == 1
      local expected = order_of(x[-1]:tolist(), descending)
      expect.equal(expected, x:argsort(-1, descending)[-1])
      for _, k in ipairs({ 1, math.min(length, 40), length // 2 }) do
        local _, positions = x:topk(k, -1, descending)
        expect.equal(table.move(expected, 1, k, 1, {}), positions[-1])
      end
    end
  end)

  it("finds the greatest of a row that only rises", function()
    expect.equal({ 999, 998, 997 }, (lk.arange(0, 1000, { device = target.type }):topk(3)))
  end)
end)

describe("cumsum #device", function()
  it("loses nothing along a long row", function()
    local sums = lk.full({ VOCABULARY }, 0.1, { device = target.type }):cumsum(1)
    expect.close(lk.arange(1, VOCABULARY + 1, { dtype = "float64" }) * 0.1, sums, 2e-7)
  end)
end)

describe("multinomial #device", function()
  local function assert_frequency(chance, hits)
    local n = hits:numel()
    assert.near(n * chance, hits:sum():item(), 4 * math.sqrt(n * chance * (1 - chance)))
  end

  it("draws from each row's own weights, with replacement", function()
    local picks = on_device({ { 0, 1, 3, 0 }, { 1e308, 0, 0, 1e308 } }, "float64"):multinomial(4000, true)
    assert.same({ "int64", { 2, 4000 } }, { picks.dtype, picks.shape })
    for row, chances in ipairs({ { 0, 0.25, 0.75, 0 }, { 0.5, 0, 0, 0.5 } }) do
      for category, chance in ipairs(chances) do
        assert_frequency(chance, picks[row]:eq(category - 1))
      end
    end
  end)

  it("draws each from what is left, without replacement", function()
    local weights = { 1, 0, 2, 5 }
    local picks = on_device(weights, "bfloat16"):expand({ 4000, 4 }):multinomial(2)
    for i, first in ipairs(weights) do
      for j, second in ipairs(weights) do
        local both = picks[{ {}, 1 }]:eq(i - 1):logical_and(picks[{ {}, 2 }]:eq(j - 1))
        assert_frequency(i == j and 0 or first / 8 * second / (8 - first), both)
      end
    end
  end)

  it("reaches both ends of a long row", function()
    local weights = lk.zeros({ VOCABULARY }, { device = target.type })
    weights[1], weights[-1] = 1, 3
    local picks = weights:multinomial(400, true)
    assert_frequency(0.75, picks:eq(VOCABULARY - 1))
    assert_frequency(1, picks:eq(0):logical_or(picks:eq(VOCABULARY - 1)))
    expect.equal({ 0, VOCABULARY - 1 }, (weights:multinomial(2):sort()))
  end)

  it("says what is wrong with the probabilities", function()
    for message, weights in pairs({
      ["hold NaN"] = { 1, 0 / 0 },
      ["hold inf"] = { 1, 1 / 0 },
      ["cannot be negative, got -2"] = { 1, -2 },
      ["sums to 0"] = { { 1, 1 }, { 0, 0 } },
      ["a row with 1 probabilities above 0"] = { 0, 1 },
      ["without replacement from 1 categories"] = { 1 },
      ["a vector or a matrix"] = 1,
    }) do
      expect.raises(function() on_device(weights):multinomial(2) end, message)
    end
    expect.raises(function() on_device({ 1 }):multinomial(0) end, "num_samples must be positive")
  end)
end)
