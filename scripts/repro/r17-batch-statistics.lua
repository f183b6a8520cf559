local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local ROWS = { { { 1 } }, { { 2 }, { 3 }, { 6 } } }

local function own_rows()
  return lk.tensor(ROWS[dist.rank() + 1], { device = dist.device() })
end

-- One process sees 1, 2, 3 and 6, whose mean is 3 and whose biased variance is 3.5.
local function check(normalised)
  local expected = (own_rows() - 3) / math.sqrt(3.5 + 1e-5)
  assert(lk.allclose(normalised, expected, { atol = 1e-5 }), "the rows are not normalised as one batch")
end

return lk.repro {
  title = "Synchronised batch norm weighs a short batch like a full one",
  source = "https://github.com/pytorch/pytorch/issues/22192",
  symptom = [[A hand-written synchronised batch norm averages the ranks' means. That is right only while every rank has
    the same number of rows.]],
  fix = "nn.SyncBatchNorm weighs each rank by its rows.",
  ranks = 2,

  faulty = function()
    local x = own_rows()
    local mean = dist.all_reduce(x:mean(), { op = "avg" })
    local variance = dist.all_reduce((x - mean):square():mean(), { op = "avg" })
    check((x - mean) / (variance + 1e-5):sqrt())
  end,
  expect = "not normalised as one batch",

  right = function()
    local norm = nn.SyncBatchNorm(1):to(dist.device())
    check(norm(own_rows()))
    assert(math.abs(norm.running_mean:item() - 0.3) < 1e-6, "the running mean is wrong")
    assert(math.abs(norm.running_var:item() - 1.366667) < 1e-5, "the running variance is wrong")
  end,
}
