-- Ops that draw random numbers. No fixture can hold their values, so each case names the distribution instead.
-- draw(op, n, options) gives n values, with the dtype and device in the options.
local lk = require("lockstep")

local function uniform(low, high)
  return function(x)
    return math.max(0, math.min(1, (x - low) / (high - low)))
  end
end

local function normal(mean, deviation)
  return function(x)
    return (1 + lk.tensor((x - mean) / deviation / math.sqrt(2), { dtype = "float64" }):erf():item()) / 2
  end
end

local function ones_with_chance(p)
  return function(x)
    return x <= 0 and 0 or x <= 1 and 1 - p or 1
  end
end

local function from_shape(op, n, options)
  return op({ n }, options)
end

local function like(op, n, options)
  return op(lk.empty({ n }, options))
end

local function on_ones(...)
  local arguments = { ... }
  return function(op, n, options)
    return op(lk.ones({ n }, options), table.unpack(arguments))
  end
end

-- `below(x)` is the chance of a value less than x, and is checked at each of `points`.
return {
  { op = "rand", draw = from_shape, below = uniform(0, 1), points = { 0, 0.01, 0.3, 0.5, 0.99, 1 } },
  { op = "rand_like", draw = like, below = uniform(0, 1), points = { 0, 0.3, 0.7, 1 } },
  { op = "uniform_", draw = on_ones(-3, 5), below = uniform(-3, 5), points = { -3, -2, 0, 4, 5 } },
  { op = "randn", draw = from_shape, below = normal(0, 1), points = { -3, -2, -1, 0, 0.3, 1, 2, 3 } },
  { op = "randn_like", draw = like, below = normal(0, 1), points = { -2, 0, 1 } },
  { op = "normal_", draw = on_ones(10, 0.5), below = normal(10, 0.5), points = { 9, 10, 10.5 } },
  {
    op = "randint",
    draw = function(op, n, options)
      return op(-2, 5, { n }, options)
    end,
    below = uniform(-2, 5),
    points = { -2, -1, 0, 2, 4, 5 },
  },
  {
    op = "randint_like",
    draw = function(op, n, options)
      return op(lk.empty({ n }, options), 3)
    end,
    below = uniform(0, 3),
    points = { 0, 1, 2, 3 },
  },
  { op = "random_", draw = on_ones(-2, 2), below = uniform(-2, 2), points = { -2, -1, 1, 2 } },
  {
    op = "normal",
    draw = function(op, n, options)
      return op(lk.full({ n }, 3, options), lk.full({ 1 }, 2, options))
    end,
    below = normal(3, 2),
    points = { -1, 3, 4 },
  },
  {
    op = "exponential_",
    draw = on_ones(2),
    below = function(x)
      return 1 - math.exp(-2 * x)
    end,
    points = { 0, 0.01, 0.5, 2 },
  },
  {
    op = "bernoulli",
    draw = function(op, n, options)
      return op(lk.full({ n }, 0.3, options))
    end,
    below = ones_with_chance(0.3),
    points = { 0, 0.5, 1, 1.001 },
  },
  { op = "bernoulli_", draw = on_ones(0.9), below = ones_with_chance(0.9), points = { 0, 0.5, 1, 1.001 } },
  {
    op = "randperm",
    draw = function(op, n, options)
      return op(2 * n, { device = options.device }):narrow(1, 1, n):to(options.dtype) / (2 * n)
    end,
    below = uniform(0, 1),
    points = { 0, 0.1, 0.5, 0.9, 1 },
  },
  {
    op = "multinomial",
    draw = function(op, n, options)
      return op(lk.tensor({ 1, 0, 3, 4 }, options):expand({ n, 4 }), 1):flatten():to(options.dtype)
    end,
    below = function(x)
      return ({ [0] = 0, 1 / 8, 1 / 8, 4 / 8, 1 })[x]
    end,
    points = { 0, 1, 2, 3, 4 },
  },
  {
    op = "dropout",
    draw = on_ones(0.2),
    below = function(x)
      return x <= 0 and 0 or x <= 1.25 and 0.2 or 1
    end,
    points = { 0, 1e-3, 1.25, 1.251 },
  },
}
