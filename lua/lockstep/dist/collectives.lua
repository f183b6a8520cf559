--- The collectives on tensors. Each takes `group` and `async`; `src` and `dst` are ranks of the world.
local calls = require("lockstep.dist.calls")
local check = require("lockstep.check")
local core = require("lockstep.core")
local groups = require("lockstep.dist.groups")

---@class lk.Collectives
local collectives = {}

--- What an async collective returns.
---@class lk.Work
---@field package work userdata?
---@field package tensor lk.Tensor?
---@field package in_place boolean
---@field package wants_sizes boolean?
---@field package results any[]
local Work = { __name = "lockstep.Work" }
Work.__index = Work

--- Returns what the call would have returned without `async`.
---@return any ...
Work.wait = core.entry(function(self)
  check.argument("wait", "self (a method is called with a colon)", self, check.table)
  if self.work then
    self.results = table.pack(calls.wait(self.tensor, self.work, self.wants_sizes))
    self.results[1] = self.in_place and self.tensor or self.results[1]
    self.work, self.tensor = nil, nil
  end
  return table.unpack(self.results, 1, self.results.n)
end)

local KINDS = {
  op = check.one_of("sum", "avg", "max", "min", "product"),
  src = check.integer,
  dst = check.integer,
  return_sizes = check.boolean,
}

---@param kind string
---@param in_place boolean
---@param ... string its options, besides group and async
---@return fun(tensor: lk.Tensor?, options?: table, peer?: integer): any, integer[]?
local function collective(kind, in_place, ...)
  local accepted = { group = groups.kind, async = check.boolean }
  for _, name in ipairs({ ... }) do
    accepted[name] = KINDS[name]
  end
  local has_root = accepted.src or accepted.dst
  return function(tensor, options, peer)
    local given = check.options(kind, options, accepted)
    local group = groups.or_world(given.group)
    peer = peer or has_root and (given.src or given.dst or group:ranks()[1]) or nil
    local work = calls.start(tensor, kind, group, given.op, peer, given.async)
    if given.async then
      return setmetatable({ work = work, tensor = tensor, in_place = in_place, wants_sizes = given.return_sizes }, Work)
    elseif not in_place then
      return calls.wait(tensor, work, given.return_sizes)
    end
    calls.wait(tensor, work)
    return tensor
  end
end

--- Hides the third parameter.
---@param run function
---@return fun(tensor: lk.Tensor?, options?: table): any, integer[]?
local function public(run)
  return function(tensor, options)
    return run(tensor, options)
  end
end

--- Combines the ranks' tensors in place, and returns the tensor. op is sum, avg, max, min or product.
--- Sums and averages are differentiable, unless the tensor is a leaf.
--- With async, every collective returns a handle whose :wait() gives the result.
---@usage dist.all_reduce(tensor, { op = "sum", group, async })
collectives.all_reduce = public(collective("all_reduce", true, "op"))
--- Copies the tensor of src into every rank's, and returns it. Differentiable, unless the tensor is a leaf.
---@usage dist.broadcast(tensor, { src = 0, group, async })
collectives.broadcast = public(collective("broadcast", true, "src"))
--- Combines the ranks' tensors in place on dst. The others do not change.
---@usage dist.reduce(tensor, { dst = 0, op = "sum", group, async })
collectives.reduce = public(collective("reduce", true, "dst", "op"))
--- Every rank's rows, joined in rank order. Differentiable. return_sizes adds each rank's number of rows.
---@usage dist.all_gather(tensor, { return_sizes, group, async })
collectives.all_gather = public(collective("all_gather", false, "return_sizes"))
--- Every rank's rows, joined in rank order on dst, and nil elsewhere.
---@usage dist.gather(tensor, { dst = 0, return_sizes, group, async })
collectives.gather = public(collective("gather", false, "dst", "return_sizes"))
--- This rank's equal part of the rows of src. The other ranks' tensors only name a device, and may be nil.
---@usage dist.scatter(tensor, { src = 0, group, async })
collectives.scatter = public(collective("scatter", false, "src"))
--- This rank's equal part of the rows of the reduction. Sums and averages are differentiable.
---@usage dist.reduce_scatter(tensor, { op = "sum", group, async })
collectives.reduce_scatter = public(collective("reduce_scatter", false, "op"))
--- This rank's equal part of every rank's rows, joined in rank order. Differentiable.
---@usage dist.all_to_all(tensor, { group, async })
collectives.all_to_all = public(collective("all_to_all", false))

local INTO_OPTIONS = { group = groups.kind, async = check.boolean }

--- Fills `output` with every rank's `input`, in rank order, and returns it. All inputs have one shape, so on a GPU it
--- is launched at once, where all_gather first waits for the other ranks' sizes. It has no gradient.
---@param output lk.Tensor the inputs joined along dimension 1, stacked or flattened
---@param input lk.Tensor
---@param options? { group?: lk.Group, async?: boolean }
---@return any
function collectives.all_gather_into_tensor(output, input, options)
  local name = "all_gather_into_tensor"
  check.argument(name, "output", output, check.tensor)
  check.argument(name, "input", input, check.tensor)
  local given = check.options(name, options, INTO_OPTIONS)
  local work = calls.start(output, "all_gather", groups.or_world(given.group), nil, nil, given.async, nil, input)
  if given.async then
    return setmetatable({ work = work, tensor = output, in_place = true }, Work)
  end
  calls.wait(output, work)
  return output
end

local barrier, send, recv = collective("barrier", true), collective("send", true), collective("recv", true)

--- Waits until every rank has called it.
---@param options? { group?: lk.Group, async?: boolean }
function collectives.barrier(options)
  return barrier(nil, options)
end

--- Sends to `dst`, which calls recv. A small send returns without waiting for its receiver.
---@param tensor lk.Tensor
---@param dst integer
---@param options? { group?: lk.Group, async?: boolean }
function collectives.send(tensor, dst, options)
  return send(tensor, options, check.argument("send", "dst", dst, check.integer))
end

--- Fills the tensor with what `src` sends.
---@param tensor lk.Tensor
---@param src integer
---@param options? { group?: lk.Group, async?: boolean }
function collectives.recv(tensor, src, options)
  return recv(tensor, options, check.argument("recv", "src", src, check.integer))
end

return collectives
