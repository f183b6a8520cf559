local expect = require("support.expect")
local lk = require("lockstep")
local target = require("support.target")
local init = lk.nn.init

local function parameter(shape, dtype)
  return lk.nn.Parameter(lk.zeros(shape, { dtype = dtype, device = target.type }))
end

describe("nn.init #device", function()
  before_each(function()
    lk.manual_seed(0)
  end)

  it("fills a parameter, or a view of one, outside the graph", function()
    local p = parameter({ 2, 3 })
    assert.equal(p, init.constant_(p, 0.5))
    init.zeros_(p[1])
    init.ones_(p[{ {}, 3 }])
    expect.equal({ { 0, 0, 1 }, { 0.5, 0.5, 1 } }, p)
    expect.equal({ { 1, 0, 0 }, { 0, 1, 0 } }, init.eye_(p))
    assert.is_true(p.is_leaf and p.requires_grad and lk.is_grad_enabled())
    assert.same({ 0, 3 }, init.kaiming_normal_(parameter({ 0, 3 })).shape)
  end)

  -- The weight has a fan_in of 200 and a fan_out of 400. The truncated moments come from the closed form.
  for _, case in ipairs({
    { "uniform_", { -1, 3 }, mean = 1, std = 4 / 12 ^ 0.5, least = -1, most = 3 },
    { "normal_", { { mean = 2, std = 0.02 } }, mean = 2, std = 0.02 },
    { "xavier_uniform_", {}, std = (2 / 600) ^ 0.5, least = -0.1001, most = 0.1001 },
    { "xavier_normal_", { 3 }, std = 3 * (2 / 600) ^ 0.5 },
    { "kaiming_uniform_", { 5 ^ 0.5 }, std = 600 ^ -0.5, least = -0.0708, most = 0.0708 },
    { "kaiming_normal_", {}, std = 0.1 },
    { "kaiming_normal_", { { mode = "fan_out", nonlinearity = "tanh" } }, std = 5 / 3 / 20 },
    { "trunc_normal_", {}, std = 0.87963, least = -2, most = 2 },
    { "trunc_normal_", { { std = 0.02 } }, std = 0.02 },
    { "trunc_normal_", { 0, 1, -0.5, 1 }, mean = 0.20663, std = 0.41566, least = -0.5, most = 1 },
    { "trunc_normal_", { 1, 2, -math.huge, -9 }, mean = 1 - 2 * 5.18650, std = 2 * 0.18082, most = -9 },
  }) do
    it(("%s draws with a deviation of %.3g"):format(case[1], case.std), function()
      local p = init[case[1]](parameter({ 40, 20, 2, 5 }), table.unpack(case[2]))
      assert.near(case.mean or 0, p:mean():item(), 0.04 * case.std)
      assert.near(case.std, p:std():item(), 0.05 * case.std)
      assert.is_true(p:min():item() >= (case.least or -math.huge) and p:max():item() <= (case.most or math.huge))
    end)
  end

  it("orthogonal_ makes the shorter side orthogonal", function()
    local wide = init.orthogonal_(parameter({ 3, 2, 4 }), 2):flatten(2)
    expect.close(lk.eye(3) * 4, wide:matmul(wide:t()), 1e-5)
    local tall = init.orthogonal_(parameter({ 6, 5 }, "float64"))
    expect.close(lk.eye(5), tall:t():matmul(tall), 1e-14)
  end)

  it("knows PyTorch's gains", function()
    expect.close({ 1, 1.4142136, 1.4141429, 1.3867505 }, {
      init.calculate_gain("conv2d"), init.calculate_gain("relu"), init.calculate_gain("leaky_relu"),
      init.calculate_gain("leaky_relu", 0.2),
    })
  end)

  it("refuses misuse", function()
    expect.raises(function() init.xavier_uniform_(parameter({ 3 })) end, "at least 2 dimensions, got shape [3]")
    expect.raises(function() init.zeros_(nil) end, "must be a tensor, got nil")
    expect.raises(function() init.normal_(parameter({ 3 }), { stdev = 1 }) end, "did you mean 'std'")
    expect.raises(function() init.trunc_normal_(parameter({ 3 }), 0, 1, 2, 1) end, "no values from 2 to 1")
  end)
end)
