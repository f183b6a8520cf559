--- Ranks and collectives.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local groups = require("lockstep.dist.groups")
local objects = require("lockstep.dist.objects")

---@class lk.dist: lk.Collectives
local dist = {
  all_gather_object = objects.all_gather_object,
  broadcast_object = objects.broadcast_object,
  device = core.job_device,
  fault = require("lockstep.dist.fault"),
  global_mean = require("lockstep.dist.mean"),
  verify = require("lockstep.dist.verify"),
  ---@type { WORLD: lk.Group }
  group = setmetatable({}, {
    __index = function(_, name)
      return name == "WORLD" and groups.world() or nil
    end,
  }),
}

for name, collective in next, (require("lockstep.dist.collectives")) do
  dist[name] = collective
end

--- This rank, from 0. In a group, its place there, or -1 if it is no member.
---@param group? lk.Group
---@return integer
function dist.rank(group)
  return groups.resolve("rank", group):rank()
end

---@param group? lk.Group
---@return integer
function dist.world_size(group)
  return groups.resolve("world_size", group):size()
end

--- This rank among those of its host.
---@return integer
function dist.local_rank()
  return groups.world():rank()
end

--- Every rank calls this, member or not, with the same list.
---@param ranks integer[]
---@return lk.Group
function dist.new_group(ranks)
  return core.new_group(check.argument("new_group", "the ranks", ranks, check.table))
end

---@return { collectives: integer }
function dist.stats()
  return { collectives = core.collective_count() }
end

local INIT_OPTIONS = {
  backend = check.one_of("shm", "nccl"),
  store = check.anything,
  rank = check.count,
  world_size = check.positive_integer,
  timeout = check.positive,
}

--- Optional. It sets the timeout, in seconds, and checks that the job is what the script expects.
---@param options? { backend?: "shm"|"nccl", rank?: integer, world_size?: integer, timeout?: number }
function dist.init(options)
  local given, world = check.options("init", options, INIT_OPTIONS), groups.world()
  if given.store ~= nil then
    errors.raise("init", "stores are not offered yet; start the ranks with `lockstep run -n N`")
  end
  if (given.rank or world:rank()) ~= world:rank() or (given.world_size or world:size()) ~= world:size() then
    errors.raise("init", "the script expects rank %d of %d, but this process was started as rank %d of %d",
      given.rank or world:rank(), given.world_size or world:size(), world:rank(), world:size())
  end
  if given.backend == "nccl" and core.device_count("cuda") == 0 then
    errors.raise("init", "backend \"nccl\" needs a GPU, but %s", select(2, core.device_count("cuda")))
  end
  if given.timeout then
    core.set_timeout(given.timeout)
  end
end

return errors.export(dist)
