local lk = require "lockstep"
local nn, dist = lk.nn, lk.dist

local Block = nn.Module:extend("Block")

function Block:init(checkpoint)
  self.w, self.dropout, self.checkpoint = nn.Parameter(lk.ones({ 64 })), nn.Dropout(0.5), checkpoint
end

function Block:forward()
  return self.checkpoint(function(w) return self.dropout(w) end, self.w)
end

-- With w = 1, the output is the mask, and so is its own gradient.
local function check(checkpoint)
  local ddp = nn.DDP(Block(checkpoint):to(dist.device()))
  local mask = ddp()
  mask:sum():backward()
  local expected = dist.all_reduce(mask:detach():clone(), { op = "avg" })
  assert(lk.equal(ddp.module.w.grad, expected), "backward used another dropout mask than forward")
end

return lk.repro {
  title = "A recomputed segment draws a new dropout mask",
  symptom = [[Hand-written activation checkpointing runs the segment again in backward. The random stream has moved on
    by then, so the gradient is that of a different network.]],
  fix = "lk.autograd.checkpoint restores the random state.",
  ranks = 2,

  faulty = function()
    local function forward(ctx, segment, input)
      ctx.segment, ctx.input = segment, input:detach()
      return segment(input)
    end
    local function backward(ctx, grad)
      local _ <close> = lk.enable_grad()
      local input = ctx.input:requires_grad_()
      return nil, lk.autograd.grad(ctx.segment(input):mul(grad):sum(), { input })[1]
    end
    check(lk.autograd.Function { name = "Recompute", forward = forward, backward = backward })
  end,
  expect = "backward used another dropout mask than forward",

  right = function()
    check(lk.autograd.checkpoint)
  end,
}
