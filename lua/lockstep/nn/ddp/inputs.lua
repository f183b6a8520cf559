--- Ranks that were seeded alike and draw their own batches all draw the same ones, so N ranks learn from the data of
--- one. This raises an error once a wrapper's inputs have been equal on all ranks, and changing, for three steps.
---
--- It needs no collective on the CPU. The hashes of the three batches are the key of a fact whose value is the rank, so
--- the values are compared, and differ, exactly when all ranks have the same key. Reading a GPU's inputs is a wait, so
--- there they are read in the first step, and after it only if the ranks' were equal.
local batches = require("lockstep.data.batches")
local core = require("lockstep.core")
local current = require("lockstep.capture.current")
local digest = require("lockstep.nn.ddp.inputs_digest")
local facts = require("lockstep.nn.ddp.facts")
local reports = require("lockstep.nn.ddp.reports")
local watch_loaders = require("lockstep.nn.ddp.inputs_loaders")

local inputs = {}

local STEPS = 3

--- Larger inputs are hashed in windows of several steps, so far apart that a step reads no more than this on average.
local BYTES_A_STEP, WINDOW = 16 << 10, 8

--- After this many steps the windows grow rarer. Only a short hash of a key travels, so in a long run two would
--- collide.
local EARLY_STEPS = 128

--- Of the forwards in one step, only the first few are read.
local MOST_FORWARDS = 4

--- Ranks that draw from a handful of batches may draw the same ones by chance. After the first steps, a batch therefore
--- counts only if it is not among this many that the rank has had.
local REMEMBERED = 1024

---@class lk.InputWatch
---@field package state lk.DDPState
---@field package rank string
---@field package on_gpu boolean
---@field package is_finished boolean nothing more will be read
---@field package forwards integer in this step
---@field package whole? integer this step's hashes, as inputs_digest gives them; nil if it cannot be compared
---@field package batch integer
---@field package bytes integer in the last inputs that were listed
---@field package read_any boolean
---@field package latest? integer the last step's batch
---@field package run integer[] the whole hashes of the latest new batches
---@field package seen table<integer, true> batches
---@field package distinct integer how often the batch has changed
---@field package drawn integer what Loaders had shared when the last step ended
---@field package first? integer the first step's whole hash
local Watch = {}
Watch.__index = Watch

---@param self lk.InputWatch
---@param given lk.Inputs
local function read(self, given)
  local whole, batch, read_any = digest.hash(given)
  self.whole = self.whole and digest.mix(self.whole, whole)
  self.batch, self.read_any = digest.mix(self.batch, batch), self.read_any or read_any
end

--- A replay runs no forward, and nothing can be read during a capture. So before each replay this reads the inputs from
--- the graph's memory, which holds those of the call before.
---@param self lk.InputWatch
---@param given lk.Inputs
---@param replay_hooks lk.ReplayHooks
local function read_before_replays(self, given, replay_hooks)
  local held, read_at = given.tensors, nil
  for i, tensor in ipairs(held) do
    held[i] = tensor:detach()
  end
  replay_hooks:assume("a wrapper's inputs were to be read", function()
    if not self.is_finished and read_at ~= self.state.reductions then
      read_at, self.forwards = self.state.reductions, self.forwards + 1
      for i, tensor in ipairs(held) do
        held[i] = tensor:detach() -- a replay changes no version, so a new handle keeps the old hash from being used
      end
      read(self, given)
    end
    return true
  end)
end

---@param self lk.InputWatch
---@param bytes integer
---@return boolean
local function is_due(self, bytes)
  local period, reductions = WINDOW, self.state.reductions
  while period * BYTES_A_STEP < bytes * WINDOW or reductions >= EARLY_STEPS and period * WINDOW < reductions do
    period = 2 * period
  end
  return reductions % period < WINDOW
end

--- Takes the arguments of a forward.
function Watch:note(...)
  if self.is_finished or self.forwards >= MOST_FORWARDS then
    return
  end
  if not (self.on_gpu or current.replay_hooks or is_due(self, self.bytes)) then
    self.whole, self.forwards = nil, MOST_FORWARDS -- the last inputs tell, so these need not even be listed
    return
  end
  -- A Loader gives each rank other rows, even if they hold equal values.
  local given = not (batches.count > self.drawn and batches.latest.is_current) and digest.list(...)
  local would_wait = given and given.on_gpu and not self.on_gpu
  if given and not given.is_opaque and current.replay_hooks then
    return read_before_replays(self, given, current.replay_hooks)
  end
  self.forwards, self.bytes = self.forwards + 1, given and given.bytes or 0
  if not given or given.is_opaque or would_wait or not (self.on_gpu or is_due(self, given.bytes)) then
    self.whole = nil
  elseif self.whole then
    read(self, given)
  end
end

---@param self lk.InputWatch
local function add_batch(self)
  local is_new = self.distinct < STEPS or not self.seen[self.batch]
  self.latest, self.distinct = self.batch, self.distinct + 1
  self.seen = self.distinct % REMEMBERED == 0 and {} or self.seen
  self.seen[self.batch] = true
  if not is_new then
    self.run = {}
  elseif #self.run == STEPS then
    self.run[1], self.run[2], self.run[3] = self.run[2], self.run[3], self.whole
  else
    self.run[#self.run + 1] = self.whole
  end
end

--- Ends a step. A step that repeats its batch, as a sharpness-aware one does, neither adds to the run nor ends it.
---@return boolean is_suspect this rank's batch has just completed a run
---@package
function Watch:end_step()
  local is_read = self.whole ~= nil and self.forwards > 0
  local is_changed = is_read and self.batch ~= self.latest
  self.first = self.state.reductions == 0 and is_read and self.whole or nil
  if is_changed then
    add_batch(self)
  elseif self.whole == nil and self.run[1] then
    self.run = {}
  end
  if self.on_gpu then
    self.is_finished = self.whole == nil or self.distinct >= STEPS or self.read_any and not is_changed
  end
  self.whole, self.batch, self.forwards, self.read_any, self.drawn = 0, 0, 0, false, batches.count
  return is_changed and #self.run == STEPS
end

--- This makes a collective, but only in a GPU's first reduction.
function Watch:after_buckets()
  if self.on_gpu and self.state.reductions == 1 and not current.replay_hooks then
    local is_equal = core.is_equal_on_all(self.state.group, self.first or core.job_rank())
    self.is_finished = self.is_finished or not is_equal
  end
end

facts.declare({
  of = function(state)
    local watch, rank = state.inputs, state.inputs and state.inputs.rank
    if not watch then
      return nil
    end
    -- A rank with nothing to show must still give a key, or it would count as equal to the rest.
    return not watch.is_finished and watch:end_step() and ("i8i8i8"):pack(table.unpack(watch.run)) or rank, rank
  end,
  explain = function(state)
    return ("%s have all given this wrapper the same inputs, in each of %d different batches, so they repeat "
        .. "each other's work. Ranks that are seeded alike draw the same batches: give each its own rows, with "
        .. "lk.data.Loader or lk.manual_seed(seed + dist.rank()), or wrap with same_inputs = true if this is meant")
      :format(reports.ranks(state.group:ranks()), STEPS)
  end,
})

--- Begins to watch a wrapper's inputs and the Loaders that feed it. Returns nil if its inputs may be equal.
---@param state lk.DDPState
---@return lk.InputWatch?
function inputs.watch(state)
  watch_loaders(state)
  if state.options.same_inputs or state.group:size() == 1 then
    return nil
  end
  local self = { state = state, on_gpu = not state.model.trainable[1].device:find("^cpu"), is_finished = false }
  self.whole, self.batch, self.forwards, self.read_any, self.drawn = 0, 0, 0, false, batches.count
  self.run, self.seen, self.distinct, self.bytes = {}, {}, 0, 0
  self.rank = tostring(core.job_rank())
  return setmetatable(self, Watch)
end

return inputs
