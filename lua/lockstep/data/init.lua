local core = require("lockstep.core")
local errors = require("lockstep.errors")

---@class lk.data
local data = {
  Loader = require("lockstep.data.loader"),
  TokenFile = require("lockstep.data.tokens"),
  read_csv = require("lockstep.data.csv"),
  read_idx = core.read_idx,
  read_npy = core.read_npy,
  write_npy = core.write_npy,
}

return errors.export(data)
