--- Readers of whole files, over core/io.
local check = require("lockstep.check")
local core = require("lockstep.core")

local readers = {}

--- The arrays in a NumPy .npz file, by name: all of them, or only those that `names` lists.
---@param path string
---@param options? { names?: string[] }
---@return table<string, lk.Tensor>
function readers.read_npz(path, options)
  check.argument("read_npz", "the path", path, check.string)
  local names, tensors = check.options("read_npz", options, { names = check.list }).names, {}
  if not names then
    return core.read_npz("read_npz", path)
  end
  for _, name in ipairs(names) do
    tensors[name] = core.read_npz("read_npz", path, check.argument("read_npz", "a name", name, check.string))[name]
  end
  return tensors
end

--- The tensor in a NumPy .npy file. Like numpy.load, it gives a table of them for an .npz file.
---@param path string
---@return any
function readers.read_npy(path, ...)
  check.argument("read_npy", "the path", path, check.string)
  check.nothing("read_npy", ...)
  return core.is_zip(path) and core.read_npz("read_npy", path) or core.read_npy(path)
end

--- The text of a file, which may be gzipped. UTF-16 that has a byte-order mark becomes UTF-8.
---@param path string
---@return string
function readers.read_text(path, ...)
  check.nothing("read_text", ...)
  return core.read_text("read_text", check.argument("read_text", "the path", path, check.string))
end

return readers
