local lk = require "lockstep"
local dist = lk.dist

local function check(waits)
  local loss = lk.tensor(1 + 2 * dist.rank(), { device = dist.device() })
  local work = dist.all_reduce(loss, { op = "avg", async = true })
  if waits then
    work:wait()
  end
  assert(loss:item() == 2, "the logged loss is this rank's own")
end

return lk.repro {
  title = "A loss is logged before its async average has arrived",
  symptom = [[Whether the script reads its own loss or the average would depend on timing. Lockstep refuses the read,
    and names the call that is still in flight.]],
  fix = "Wait for the handle first.",
  ranks = 2,

  faulty = function()
    check(false)
  end,
  expect = "cannot be read yet, because the async all_reduce",

  right = function()
    check(true)
  end,
}
