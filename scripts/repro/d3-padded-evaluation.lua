local lk = require "lockstep"
local dist = lk.dist

local CORRECT = { 1, 0, 0, 0, 0 } -- whether the model gets each sample right

local function check(correct, count)
  local accuracy = dist.global_mean(correct, count)
  assert(accuracy == 0.2, ("the accuracy is %.3f, but 1 sample of 5 is right"):format(accuracy))
end

return lk.repro {
  title = "Accuracy depends on the number of ranks",
  source = "https://github.com/pytorch/pytorch/issues/25162",
  symptom = [[The sampler gives every rank the same number of samples by starting the data again, so some samples are
    scored twice.]],
  fix = "lk.data.Loader repeats nothing, and dist.global_mean weighs the uneven shares.",
  ranks = 2,

  faulty = function()
    local share, correct = math.ceil(#CORRECT / dist.world_size()), 0
    for i = 0, share - 1 do
      correct = correct + CORRECT[(i * dist.world_size() + dist.rank()) % #CORRECT + 1]
    end
    check(correct, share)
  end,
  expect = "the accuracy is 0.333",

  right = function()
    local _ <close> = lk.no_grad()
    local correct, count = 0, 0
    for batch in lk.data.Loader({ lk.tensor(CORRECT):to(dist.device()) }, { batch_size = 2 }):epoch() do
      correct, count = correct + batch:sum():item(), count + #batch
    end
    check(correct, count)
  end,
}
