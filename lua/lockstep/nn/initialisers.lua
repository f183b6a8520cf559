--- Defines nn.init. Each function that ends in `_` fills a tensor outside the graph, and returns it. Its settings go in
--- PyTorch's order, or by name in a last table. Those that draw take a `generator` there too.
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local generator = require("lockstep.generator")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local scope = require("lockstep.scope")

---@class lk.init
local init = {}

local number = check.range("a number", -math.huge, math.huge)
local nonlinearity_kind = check.one_of("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
  "conv_transpose3d", "sigmoid", "tanh", "relu", "leaky_relu", "selu")
local GAINS = { tanh = 5 / 3, relu = math.sqrt(2), selu = 3 / 4 }

--- The factor that keeps the variance of activations through a nonlinearity.
---@param nonlinearity string
---@param slope? number of leaky_relu; 0.01 if left out
---@return number
function init.calculate_gain(nonlinearity, slope)
  if check.argument("calculate_gain", "the nonlinearity", nonlinearity, nonlinearity_kind) == "leaky_relu" then
    return math.sqrt(2 / (1 + check.argument("calculate_gain", "the slope", slope or 0.01, number) ^ 2))
  end
  return GAINS[nonlinearity] or 1
end

---@param name string
---@param least_dims integer
---@param settings lk.Setting[]
---@param fill fun(tensor: lk.Tensor, given: table<string, any>)
---@return fun(tensor: lk.Tensor, ...: any): lk.Tensor
local function initialiser(name, least_dims, settings, fill)
  return function(tensor, ...)
    if check.argument(name, "its first argument", tensor, check.tensor):dim() < least_dims then
      errors.raise(name, "the tensor needs at least %d dimensions, got shape [%s]", least_dims,
        table.concat(tensor.shape, ", "))
    end
    local given = read_settings(name, settings, ...)
    if tensor:numel() > 0 then
      scope.no_grad(fill, tensor, given)
    end
    return tensor
  end
end

--- Fills it with a number.
---@usage nn.init.constant_(tensor, val)
init.constant_ = initialiser("constant_", 0, { { "val", number, required = true } }, function(tensor, given)
  tensor:fill_(given.val)
end)

--- Fills it with 0.
---@usage nn.init.zeros_(tensor)
init.zeros_ = initialiser("zeros_", 0, {}, function(tensor)
  tensor:fill_(0)
end)

--- Fills it with 1.
---@usage nn.init.ones_(tensor)
init.ones_ = initialiser("ones_", 0, {}, function(tensor)
  tensor:fill_(1)
end)

--- Makes a matrix the identity.
---@usage nn.init.eye_(tensor)
init.eye_ = initialiser("eye_", 2, {}, function(tensor)
  if tensor:dim() > 2 then
    errors.raise("eye_", "the tensor must be a matrix, got shape [%s]", table.concat(tensor.shape, ", "))
  end
  tensor:copy_(ops.eye(tensor:size(1), tensor:size(2), { device = tensor.device }))
end)

local GENERATOR = { "generator", generator.kind }

---@param given table<string, any>
---@return table options for a random op
local function source(given)
  return { generator = given.generator }
end

local RANGE = { { "a", number, default = 0 }, { "b", number, default = 1 }, GENERATOR }
--- Draws evenly from a to b.
---@usage nn.init.uniform_(tensor, a = 0, b = 1, { generator })
init.uniform_ = initialiser("uniform_", 0, RANGE, function(tensor, given)
  tensor:uniform_(given.a, given.b, source(given))
end)

local MEAN, STD = { "mean", number, default = 0 }, { "std", check.non_negative, default = 1 }
--- Draws from a normal distribution.
---@usage nn.init.normal_(tensor, mean = 0, std = 1, { generator })
init.normal_ = initialiser("normal_", 0, { MEAN, STD, GENERATOR }, function(tensor, given)
  tensor:normal_(given.mean, given.std, source(given))
end)

--- Proposes standard normal values between `low` and `high` for rejection sampling, and says which to accept. A wide
--- range around 0 uses the normal itself, and any other a fitted exponential, so most proposals are accepted.
---@param like lk.Tensor
---@param low number
---@param high number at least as far from 0 as `low` is
---@param options table for the random ops
---@return lk.Tensor values, lk.Tensor accepted
local function propose_normal(like, low, high, options)
  if low < 0 and high - low > 2 then
    local values = ops.randn_like(like, options)
    return values, values:ge(low):logical_and(values:le(high))
  end
  local rate = (low + math.sqrt(low ^ 2 + 4)) / 2
  local values = low - (ops.rand_like(like, options) * (math.exp(-rate * (high - low)) - 1)):log1p() / rate
  local log_chance = ((math.min(rate, high) - rate) ^ 2 - (values - rate):square()) / 2
  return values, ops.rand_like(like, options):log():le(log_chance)
end

local TRUNCATED = {
  MEAN, { "std", check.positive, default = 1 }, { "a", number, default = -2 }, { "b", number, default = 2 },
  GENERATOR,
}
--- Draws from the part of a normal distribution that lies from a to b.
---@usage nn.init.trunc_normal_(tensor, mean = 0, std = 1, a = -2, b = 2, { generator })
init.trunc_normal_ = initialiser("trunc_normal_", 0, TRUNCATED, function(tensor, given)
  local low, high, scale = (given.a - given.mean) / given.std, (given.b - given.mean) / given.std, given.std
  if not (low < high and low < 1e6 and high > -1e6) then
    errors.raise("trunc_normal_", "a normal with mean %g and std %g has no values from %g to %g", given.mean,
      given.std, given.a, given.b)
  elseif -low > high then
    low, high, scale = -high, -low, -scale
  end
  local values, accepted = propose_normal(ops.empty_like(tensor, { dtype = "float64" }), low, high, source(given))
  while not accepted:all() do
    local others, also_accepted = propose_normal(values, low, high, source(given))
    values, accepted = ops.where(accepted, values, others), accepted:logical_or(also_accepted)
  end
  tensor:copy_((values * scale + given.mean):clamp(given.a, given.b))
end)

--- Returns the fan-in and fan-out of a weight whose shape is [out, in, ...].
---@param tensor lk.Tensor
---@return { fan_in: number, fan_out: number }
local function fans(tensor)
  return { fan_in = tensor:numel() / tensor:size(1), fan_out = tensor:numel() / tensor:size(2) }
end

local function xavier_std(tensor, given)
  local fan = fans(tensor)
  return given.gain * math.sqrt(2 / (fan.fan_in + fan.fan_out))
end

local function kaiming_std(tensor, given)
  return init.calculate_gain(given.nonlinearity, given.a) / math.sqrt(fans(tensor)[given.mode])
end

---@param std_of fun(tensor: lk.Tensor, given: table<string, any>): number
local function uniform_with(std_of)
  return function(tensor, given)
    local bound = math.sqrt(3) * std_of(tensor, given)
    tensor:uniform_(-bound, bound, source(given))
  end
end

---@param std_of fun(tensor: lk.Tensor, given: table<string, any>): number
local function normal_with(std_of)
  return function(tensor, given)
    tensor:normal_(0, std_of(tensor, given), source(given))
  end
end

local GAIN = { { "gain", check.non_negative, default = 1 }, GENERATOR }
local KAIMING = {
  { "a", number, default = 0 },
  { "mode", check.one_of("fan_in", "fan_out"), default = "fan_in" },
  { "nonlinearity", nonlinearity_kind, default = "leaky_relu" },
  GENERATOR,
}
--- Draws evenly, with a deviation of gain * sqrt(2 / (fan_in + fan_out)).
---@usage nn.init.xavier_uniform_(tensor, gain = 1, { generator })
init.xavier_uniform_ = initialiser("xavier_uniform_", 2, GAIN, uniform_with(xavier_std))
--- Draws normally, with a deviation of gain * sqrt(2 / (fan_in + fan_out)).
---@usage nn.init.xavier_normal_(tensor, gain = 1, { generator })
init.xavier_normal_ = initialiser("xavier_normal_", 2, GAIN, normal_with(xavier_std))
--- Draws evenly, with a deviation of the nonlinearity's gain / sqrt(fan).
---@usage nn.init.kaiming_uniform_(tensor, a = 0, mode = "fan_in", nonlinearity = "leaky_relu", { generator })
init.kaiming_uniform_ = initialiser("kaiming_uniform_", 2, KAIMING, uniform_with(kaiming_std))
--- Draws normally, with a deviation of the nonlinearity's gain / sqrt(fan).
---@usage nn.init.kaiming_normal_(tensor, a = 0, mode = "fan_in", nonlinearity = "leaky_relu", { generator })
init.kaiming_normal_ = initialiser("kaiming_normal_", 2, KAIMING, normal_with(kaiming_std))

--- Applies the Gram-Schmidt process in place. Projecting twice removes the rounding error of the first projection.
---@param rows lk.Tensor no more of them than each is long
local function orthonormalise(rows)
  for i = 1, #rows do
    local row, earlier = rows[i], rows:narrow(1, 1, i - 1)
    for _ = 1, 2 do
      row:sub_(earlier:matmul(row):matmul(earlier))
    end
    row:div_(row:norm())
  end
end

--- Draws orthonormal rows, or columns if there are fewer of those, and scales them.
---@usage nn.init.orthogonal_(tensor, gain = 1, { generator })
init.orthogonal_ = initialiser("orthogonal_", 2, GAIN, function(tensor, given)
  local height, width = #tensor, tensor:numel() // #tensor
  local options = source(given)
  options.dtype, options.device = tensor.dtype == "float64" and "float64" or "float32", tensor.device
  local rows = ops.randn({ math.min(height, width), math.max(height, width) }, options)
  orthonormalise(rows)
  tensor:copy_((height > width and rows:t() or rows):reshape(tensor.shape) * given.gain)
end)

return errors.export(init)
