local USAGE = [[
Replays OpInfo, which is PyTorch's own set of sample calls, and compares each result and gradient with PyTorch's.

  lockstep scripts/opinfo/replay.lua [OPTION...] [OP...]    OpInfo's names, such as sum or nn.functional.gelu

  --python PYTHON    one that has torch, numpy and expecttest. By default LOCKSTEP_PYTHON, or else python3
  --dtype NAME       only the samples of this dtype; may be repeated
  --device NAME      by default cpu
  --verbose          every call that was not right, rather than the first of each kind
  --missing          also names the ops that Lockstep lacks

PyTorch's answers are kept in ~/.cache/lockstep/opinfo, so Python runs only for an op that is new. Delete that folder
after changing PyTorch. A wrong call fails any run. A run of all ops also fails with fewer than 330 of them, or with 3%
of the calls refused.
]]
local folder_of_script = arg[0]:match("^(.*)/") or "."
package.path = folder_of_script .. "/?.lua;" .. package.path
local check = require("check")
local json = require("lockstep.json")
local lk = require("lockstep")
local translate = require("translate")

local FEWEST_OPS, MOST_REFUSED = 330, 0.03

local settings = { python = os.getenv("LOCKSTEP_PYTHON") or "python3", device = "cpu", dtypes = {}, ops = {} }
local words = table.move(arg, 1, #arg, 1, {})
while #words > 0 do
  local word = table.remove(words, 1)
  if word == "--verbose" or word == "--missing" then
    settings[word:sub(3)] = true
  elseif (word == "--python" or word == "--device") and words[1] then
    settings[word:sub(3)] = table.remove(words, 1)
  elseif word == "--dtype" and words[1] then
    settings.dtypes[table.remove(words, 1)] = true
  elseif word:find("^%-") then
    (word == "--help" and io.stdout or io.stderr):write(USAGE)
    os.exit(word == "--help" and 0 or 2)
  else
    table.insert(settings.ops, word)
  end
end

---@param message string
local function die(message)
  io.stderr:write("replay.lua: ", message, "\n")
  os.exit(1)
end

---@param path string
---@return string?
local function read_file(path)
  local file <close> = io.open(path, "rb")
  return file and file:read("a")
end

local recorder = folder_of_script .. "/record.py"

--- Records from another version of record.py may mean something else, so each version has its own folder.
---@return string
local function cache_folder()
  local hash = 0
  for byte in assert(read_file(recorder)):gmatch(".") do
    hash = (hash * 31 + byte:byte()) & 0xffffffff
  end
  local home = os.getenv("XDG_CACHE_HOME") or (os.getenv("HOME") or "/tmp") .. "/.cache"
  return ("%s/lockstep/opinfo/%08x"):format(home, hash)
end

local cache = cache_folder()

---@param wanted string[] each is OP.DTYPE
local function record(wanted)
  local command = { settings.python, recorder, cache, table.unpack(wanted) }
  for i, word in ipairs(command) do
    command[i] = "'" .. word:gsub("'", "'\\''") .. "'"
  end
  io.stderr:write(("Recording PyTorch's answers in %s\n"):format(cache))
  if not os.execute(table.concat(command, " ")) then
    die(settings.python .. " could not record the samples; it needs torch, numpy and expecttest")
  end
end

if not read_file(cache .. "/index.json") then
  record({})
end
local index = json.decode(assert(read_file(cache .. "/index.json")))

local is_whole, names = #settings.ops == 0, settings.ops
for name in lk.pairs(is_whole and index.ops or {}) do
  names[#names + 1] = name
end

local present, missing, unrecorded = {}, {}, {}
for _, name in ipairs(names) do
  local op = { name = name, callee = translate.callee(index.in_place[name] or name), stems = {} }
  if not index.ops[name] then
    die("OpInfo has no op named " .. name)
  end
  for _, dtype in ipairs(index.ops[name]) do
    if op.callee and (settings.dtypes[dtype] or not next(settings.dtypes)) then
      local stem = name .. "." .. dtype
      local file <close> = io.open(("%s/%s.json"):format(cache, stem))
      table.insert(op.stems, stem)
      unrecorded[#unrecorded + 1] = not file and stem or nil
    end
  end
  table.insert(op.callee and present or missing, op.callee and op or name)
end
if #unrecorded > 0 then
  record(unrecorded)
end

local function new_counts()
  return setmetatable({}, { __index = function() return 0 end })
end

--- Replays every sample of an op, and prints a line for it unless all are right.
---@param op { name: string, callee: function, stems: string[] }
---@return table<string, integer> counts
local function replay(op)
  local counts, notes, seen = new_counts(), {}, {}
  for _, stem in ipairs(op.stems) do
    local recorded = json.decode(assert(read_file(("%s/%s.json"):format(cache, stem))))
    local vectors = lk.load(("%s/%s.safetensors"):format(cache, stem))
    counts.failed_in_pytorch = counts.failed_in_pytorch + recorded.failed_in_pytorch
    for _, call in ipairs(recorded.calls) do
      local verdict, why, arguments = check(op.name, op.callee, call, translate.reader(vectors, settings.device))
      counts.calls, counts[verdict] = counts.calls + 1, counts[verdict] + 1
      if verdict == "right" then
        counts.random = counts.random + (call.is_random and 1 or 0)
        counts.gradients = counts.gradients + (#call.gradients > 0 and not call.is_random and 1 or 0)
      end
      local kind = why and why:gsub("%b[]", ""):gsub("%-?[%d.]+[%de+-]*", "")
      if kind and (settings.verbose or not seen[kind] and verdict ~= "different") then
        seen[kind], notes[#notes + 1] = true, ("    %s %s: %s\n"):format(verdict, arguments, why)
      end
    end
  end
  if counts.right < counts.calls or not is_whole then
    io.write(("%-46s %6d %6d %8d %11d\n"):format(op.name, counts.calls, counts.wrong, counts.refused, counts.different),
      table.concat(notes))
    io.flush()
  end
  return counts
end

print(("%-46s %6s %6s %8s %11s"):format("op", "calls", "wrong", "refused", "on purpose"))
local total, working = new_counts(), 0
for _, op in ipairs(present) do
  local counts = replay(op)
  working = working + (2 * (counts.right + counts.different) > counts.calls and 1 or 0)
  for key, count in pairs(counts) do
    total[key] = total[key] + count
  end
end
if #missing > 0 and (settings.missing or not is_whole) then
  print("\nMissing: " .. table.concat(missing, " "))
end

local refused = total.refused / math.max(1, total.calls)
print(([[

PyTorch %s, replayed on %s
Ops: %d of %d. An op counts if most of its calls are right; %d have a name here.
Calls: %d, which are all the samples of those names but %d that PyTorch itself fails.
  right       %6d, of which %d with gradients, and %d random ones by shape and dtype only
  on purpose  %6d
  refused     %6d (%.2f%%)
  wrong       %6d]]):format(index.version, settings.device, working, #names, #present, total.calls,
  total.failed_in_pytorch, total.right, total.gradients, total.random, total.different, total.refused, 100 * refused,
  total.wrong))

if total.wrong > 0 then
  die("some calls are wrong")
elseif total.calls == 0 or not is_whole and #missing > 0 then
  die(#missing > 0 and "an op is missing" or "there was no call to replay")
elseif is_whole and working < FEWEST_OPS then
  die(("there are fewer than %d ops"):format(FEWEST_OPS))
elseif is_whole and refused >= MOST_REFUSED then
  die(("%g%% of the calls or more are refused"):format(100 * MOST_REFUSED))
end
