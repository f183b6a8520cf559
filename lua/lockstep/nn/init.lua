local batch_norm = require("lockstep.nn.batch_norm")
local containers = require("lockstep.nn.containers")
local errors = require("lockstep.errors")
local recurrent = require("lockstep.nn.recurrent")
local registry = require("lockstep.nn.registry")

---@class lk.nn: lk.Layers
local nn = {
  Module = require("lockstep.nn.module"),
  Sequential = require("lockstep.nn.sequential"),
  ModuleList = containers.ModuleList,
  ModuleDict = containers.ModuleDict,
  Linear = require("lockstep.nn.linear"),
  BatchNorm1d = batch_norm.BatchNorm1d,
  BatchNorm2d = batch_norm.BatchNorm2d,
  SyncBatchNorm = batch_norm.SyncBatchNorm,
  LSTM = recurrent.LSTM,
  GRU = recurrent.GRU,
  functional = require("lockstep.nn.functional"),
  init = require("lockstep.nn.initialisers"),
  utils = require("lockstep.nn.utils"),
  Parameter = registry.parameter,
  parallel = require("lockstep.nn.parallel"),
  DataParallel = require("lockstep.nn.parallel.data_parallel"),
  DDP = require("lockstep.nn.ddp"),
  DistributedDataParallel = require("lockstep.nn.ddp"),
}

for _, family in ipairs({ "layers", "spatial", "transformer" }) do
  for name, layer in next, (require("lockstep.nn." .. family)) do
    nn[name] = layer
  end
end

return errors.export(nn)
