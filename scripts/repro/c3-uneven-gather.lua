local lk = require "lockstep"
local dist = lk.dist

local ROWS = { { 1 }, { 2, 3, 4 }, {} }

local function check(gather)
  local all = gather(lk.tensor(ROWS[dist.rank() + 1], { device = dist.device() }))
  local mean = all:mean():item()
  assert(mean == 2.5, ("gathered %d rows, with mean %.2f, from the 4 with mean 2.50"):format(#all, mean))
end

return lk.repro {
  title = "Padding for a gather ends up in the result",
  source = "https://github.com/Lightning-AI/pytorch-lightning/issues/7773",
  symptom = [[Ranks hold different numbers of rows. Many libraries' gathers need equal sizes, so the script pads its
    rows, and then counts the padding as data.]],
  fix = "Do not pad: dist.all_gather takes any number of rows from each rank, even none.",
  ranks = 3,

  faulty = function()
    check(function(rows)
      local longest = dist.all_reduce(lk.tensor(#rows, { device = rows.device }), { op = "max" }):item()
      return dist.all_gather(lk.cat({ rows, lk.zeros({ longest - #rows }, { device = rows.device }) }, 1))
    end)
  end,
  expect = "gathered 9 rows",

  right = function()
    check(dist.all_gather)
  end,
}
