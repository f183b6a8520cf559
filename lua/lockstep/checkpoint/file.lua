--- The checkpoint's file, which only rank 0 touches. docs/checkpoints.md describes it.
local core = require("lockstep.core")
local json = require("lockstep.json")

local file = {}

local VERSION = "1"

--- One rank's part. For a rank other than 0, only what differs from rank 0's.
---@class lk.CheckpointPart
---@field values table<string, any> a tree for each of the script's keys
---@field layouts table<string, string[]> for each DDP wrapper
---@field random lk.SavedRandom

--- The tensors of a rank other than 0 that differ from rank 0's have names of their own.
---@param name string
---@param rank integer
---@return string
function file.name_for_rank(name, rank)
  return ("%s@%d"):format(name, rank)
end

---@param stored_name string
---@return string name
---@return integer? rank nil for a tensor of rank 0, which others may share
function file.split_name(stored_name)
  local name, rank = stored_name:match("^(.*)@(%d+)$")
  return name or stored_name, rank and math.tointeger(rank)
end

---@param path string
---@param parts lk.CheckpointPart[]
---@param tensors table<string, lk.Tensor>
function file.write(path, parts, tensors)
  local metadata = { lockstep_checkpoint = VERSION, written_by = core.version_string, ranks = json.encode(parts) }
  core.save_safetensors(path, tensors, metadata, true)
end

---@param path string
---@return lk.CheckpointPart[] parts
---@return table<string, lk.Tensor> tensors on the CPU
function file.read(path)
  local tensors, metadata = core.load_safetensors(path, nil, true)
  local version = metadata.lockstep_checkpoint
  if version and version ~= VERSION then
    error(("%s has format version %s, from Lockstep %s, but this release reads only version %s; upgrade it")
      :format(path, version, metadata.written_by, VERSION), 0)
  end
  local parts = version and core.decode_json(metadata.ranks or "")
  local valid = type(parts) == "table" and #parts > 0
  for _, part in ipairs(valid and parts or {}) do
    valid = valid and type(part) == "table"
      and type(part.values) == "table" and type(part.layouts) == "table" and type(part.random) == "table"
  end
  if not valid then
    error(("%s is not a checkpoint: its metadata does not describe the ranks"):format(path), 0)
  end
  return parts, tensors
end

return file
