--- Shows a progress bar with the rate and the time left. Only rank 0 shows it, and as plain lines when output is piped.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ordered_pairs = require("lockstep.pairs")

---@class lk.Progress
---@field package total integer
---@field package label string
---@field package columns integer 0 when output is piped
---@field package done integer
---@field package initial integer steps that an earlier run took
---@field package started number
---@field package shown_at number
---@field package metrics table<string, any>
local Progress = { __name = "lockstep.Progress" }
Progress.__index = Progress

local REDRAW_SECONDS = 0.05
-- Piped output gets PLAIN_LINES lines for a whole bar, and another after each silence of PLAIN_SECONDS.
local PLAIN_LINES = 4
local PLAIN_SECONDS = 10
local WIDEST_BAR = 30

---@param seconds number
---@return string
local function clock(seconds)
  local whole = math.ceil(math.min(seconds, 1e9))
  local text = ("%d:%02d:%02d"):format(whole // 3600, whole // 60 % 60, whole % 60)
  return (text:gsub("^0:0?", ""))
end

---@param self lk.Progress
---@return string
local function figures(self)
  local parts = { ("%d/%d"):format(self.done, self.total) }
  for name, value in ordered_pairs(self.metrics) do
    value = core.is_tensor(value) and value:item() or value -- It is read late, since that waits for a GPU.
    parts[#parts + 1] = (math.type(value) == "float" and "%s %.4f" or "%s %s"):format(name, value)
  end
  local rate = (self.done - self.initial) / math.max(core.time() - self.started, 1e-9)
  parts[#parts + 1] = (rate >= 100 and "%.0f steps/s" or "%.2f steps/s"):format(rate)
  parts[#parts + 1] = clock(math.max(self.total - self.done, 0) / rate) .. " left"
  return table.concat(parts, "  ")
end

---@param self lk.Progress
local function show(self)
  self.shown_at = core.time()
  local text = figures(self)
  if self.columns == 0 then
    print(self.label .. text)
    return
  end
  local room = math.min(WIDEST_BAR, self.columns - #self.label - #text - 3)
  local filled = math.min(room * self.done // self.total, room)
  local line = (self.label .. text):sub(1, self.columns - 1)
  if room >= 5 then
    line = ("%s%s%s  %s"):format(self.label, ("█"):rep(filled), ("░"):rep(room - filled), text)
  end
  io.stdout:write(line .. "\27[K" .. (self.done == self.total and "\n" or "\r")):flush()
end

--- Counts one step.
---@param metrics? table<string, number|string|lk.Tensor> shown beside the bar, such as { loss = loss }
function Progress:step(metrics)
  check.argument("step", "self (a method is called with a colon)", self, check.table)
  self.metrics = metrics ~= nil and check.argument("step", "the metrics", metrics, check.table) or self.metrics
  self.done = self.done + 1
  local due = core.time() - self.shown_at > (self.columns > 0 and REDRAW_SECONDS or PLAIN_SECONDS)
  local milestone = self.done * PLAIN_LINES // self.total > (self.done - 1) * PLAIN_LINES // self.total
  if core.job_rank() == 0 and (due or milestone) then
    show(self)
  end
end

errors.export(Progress)

--- A line of progress, which :step(metrics) advances. Only rank 0 shows it. initial counts an earlier run's steps.
---@param total integer steps
---@param options? { label?: string, initial?: integer }
---@return lk.Progress
return function(total, options)
  local given = check.options("Progress", options, { label = check.string, initial = check.count })
  local label, initial = given.label, math.floor(given.initial or 0)
  return setmetatable({
    total = math.max(math.floor(check.argument("Progress", "the total", total, check.count)), 1),
    label = label and label .. "  " or "",
    columns = core.terminal_columns(),
    done = initial,
    initial = initial,
    started = core.time(),
    shown_at = core.time(),
    metrics = {},
  }, Progress)
end
