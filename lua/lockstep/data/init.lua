local core = require("lockstep.core")
local errors = require("lockstep.errors")
local readers = require("lockstep.data.readers")

---@class lk.data
local data = {
  Loader = require("lockstep.data.loader"),
  TokenFile = require("lockstep.data.tokens"),
  read_csv = require("lockstep.data.csv"),
  --- The tensor in an IDX file, as in MNIST, plain or gzipped.
  ---@usage lk.data.read_idx(path)
  read_idx = core.read_idx,
  read_npy = readers.read_npy,
  read_npz = readers.read_npz,
  read_text = readers.read_text,
  --- Writes a NumPy .npy file.
  ---@usage lk.data.write_npy(path, tensor)
  write_npy = core.write_npy,
}

return errors.export(data)
