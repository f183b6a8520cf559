local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local function check(options)
  local path, model = os.tmpname(), nn.Linear(2, 1):to(dist.device())
  dist.save_checkpoint(path, { model = model })
  model.weight:detach():mul_(1e30):mul_(1e30) -- the run diverges
  pcall(dist.save_checkpoint, path, { model = model }, options)
  dist.load_checkpoint(path, { model = model })
  os.remove(path)
  assert(model.weight:isfinite():all(), "the only checkpoint holds weights that are not finite")
end

return lk.repro {
  title = "A run that has diverged overwrites its last good checkpoint",
  symptom = "The weights overflow, the next periodic save replaces the file, and there is nothing left to go back to.",
  fix = "save_checkpoint refuses weights that are not finite, and leaves the old file.",

  faulty = function() check({ check_finite = false }) end,
  expect = "weights that are not finite",

  right = function() check() end,
}
