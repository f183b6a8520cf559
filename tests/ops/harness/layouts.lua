-- Ways to hold the same values in memory. Each takes a dense tensor and returns a copy, through which gradients flow.
local lk = require("lockstep")

local layouts = {}

function layouts.dense(x)
  return x:clone()
end

--- The first dimension varies fastest.
function layouts.transposed(x)
  if x:dim() < 2 then
    return x:clone()
  end
  local reversed = {}
  for dim = 1, x:dim() do
    reversed[dim] = -dim
  end
  return x:permute(reversed):clone():permute(reversed)
end

--- The second dimension varies fastest, and results may follow that.
function layouts.channels_last(x)
  return x:clone({ memory_format = ({ [4] = "channels_last", [5] = "channels_last_3d" })[x:dim()] })
end

--- Every second element of a larger tensor, from an offset. Reading the gaps would spoil a result.
function layouts.stepped(x)
  local shape = table.move(x.shape, 1, x:dim(), 1, {})
  shape[#shape + 1] = 2
  local gap = x.dtype:find("float") and 0 / 0 or 1
  return lk.full(shape, gap, { dtype = x.dtype, device = x.device }):select(-1, 2):copy_(x)
end

return layouts
