--- The prompt's view of a job: which ranks are busy, with what, and when there is no point in waiting for them.
local core = require("lockstep.core")
local ranges = require("lockstep.shell.ranges")
local screen = require("lockstep.shell.screen")

--- A request that runs a user's code on one rank.
---@class lk.Task: lk.Ticket
---@field depth integer the rank's number of stops when it began
---@field is_quiet? boolean whoever asked shows its answer
---@field is_left? boolean Ctrl-C could not stop it, and the prompt no longer waits for it

---@class lk.Session
---@field link lk.Link
---@field targets integer[] of a line that names none
---@field has_failed boolean
---@field package tasks lk.Task[] those whose answers have not been shown, oldest first
---@field package epoch integer
---@field package last_epoch integer
---@field package script_epoch integer
---@field package is_upset boolean? the typed calls may be out of step
---@field package told string? the waits that the user knows of
local Session = {}
Session.__index = Session

local HOLD_SECONDS, STEP_SECONDS, SILENCE_SECONDS = 0.5, 2, 3

---@return integer[]
function Session:stopped_ranks()
  return ranges.sorted(self.link.stops)
end

--- The ranks whose scripts are running.
---@return integer[]
function Session:running_ranks()
  local ranks = {}
  for _, rank in ipairs(self.link:ranks()) do
    ranks[#ranks + 1] = not self.link.stops[rank] and rank or nil
  end
  return ranks
end

--- The ranks that have not finished a line, unless a breakpoint in it has stopped them.
---@param left_too? boolean
---@return integer[]
function Session:busy_ranks(left_too)
  local busy = {}
  for _, task in ipairs(self.tasks) do
    local stop = self.link.stops[task.rank]
    if not task.answer and (left_too or not task.is_left) and stop and stop.depth <= task.depth then
      busy[task.rank] = true
    end
  end
  return ranges.sorted(busy)
end

---@param wait lk.WaitAnswer
---@return string?
function Session.describe_wait(wait)
  return #wait.awaited > 0 and ("waiting for %s in %s"):format(ranges.name(wait.awaited), wait.call) or nil
end

local STOPS = {
  breakpoint = "breakpoint at %s",
  error = "failed at %s",
  collective = "paused before a collective at %s",
  here = "paused at %s",
  ["end"] = "at the end of the script",
}

---@param stop lk.StopEvent
---@return string
function Session.describe_stop(stop)
  if stop.reason == "step" then
    return ("paused after step %d at %s"):format(stop.steps, stop.place)
  end
  return STOPS[stop.reason]:format(stop.place or "no line of Lua")
end

---@package
function Session:show_stops()
  local stopped, texts, here = self.link.news.stopped, {}, {}
  self.link.news.stopped = {}
  for rank, stop in next, stopped do
    here[#here + 1] = stop.reason == "here" and rank or nil
  end
  local waits = self.link:ask_all(here, { verb = "wait" })
  for rank, stop in next, stopped do
    local detail = stop.detail or waits[rank] and Session.describe_wait(waits[rank])
    local text = Session.describe_stop(stop) .. (detail and "\n" .. detail or "")
    texts[rank] = { text = stop.reason ~= "end" and text or nil, failed = stop.reason == "error" }
    self.has_failed = self.has_failed or stop.reason == "error"
  end
  screen.fold(texts, "note")
end

--- If no rank is left, the launcher tells what happened.
---@package
function Session:show_deaths()
  local link, texts = self.link, {}
  link:learn_endings(ranges.sorted(link.news.gone))
  for rank in next, next(link.wires) and link.news.gone or {} do
    local failed = link.endings[rank] ~= "exited with status 0"
    texts[rank] = { text = (link.endings[rank] or "died") .. "; the other ranks are still here", failed = failed }
    self.has_failed = self.has_failed or failed
  end
  link.news.gone = {}
  screen.fold(texts, "note")
end

--- Shows whatever has happened. A rank's later lines are inside its earlier ones, and so end first.
function Session:show_news()
  screen.show_output({})
  while true do
    local answers = {}
    for index = #self.tasks, 1, -1 do
      local task = self.tasks[index]
      if task.answer and not answers[task.rank] then
        table.remove(self.tasks, index)
        answers[task.rank] = task.is_quiet and not task.answer.failed and {} or task.answer
        self.is_upset = self.is_upset or task.answer.upset or task.answer.gone
        self.has_failed = self.has_failed or task.answer.failed == true
      end
    end
    if not next(answers) then
      break
    end
    screen.fold(answers)
  end
  self:show_stops()
  self:show_deaths()
end

--- The waits of these ranks, if every one lacks a call from some rank; and a text that changes if any of them moves.
---@package
---@param ranks integer[]
---@return table<integer, lk.Answer>?, string?
function Session:find_waits(ranks)
  for _, rank in ipairs(ranks) do
    if self.link:is_behind(rank) then
      return nil
    end
  end
  local waits, texts, signature = self.link:ask_all(ranks, { verb = "wait" }, 0.1), {}, {}
  for i, rank in ipairs(ranks) do
    local text = waits[rank] and Session.describe_wait(waits[rank])
    if not text or self.link.stops[rank] and waits[rank].epoch ~= self.epoch then -- the script's wait, around a line
      return nil
    end
    texts[rank], signature[i] = { text = text }, ("%d %d %s"):format(rank, waits[rank].calls, text)
  end
  return texts, table.concat(signature, "\n")
end

--- Waits until no rank is busy, or all that are wait for calls that nobody is about to make. Seeing the same waits
--- twice shows that: ranks that were passing through them would have counted more calls.
---@package
---@param busy_ranks fun(): integer[]
---@param on_pass fun(): boolean whether to look for waits
---@return table<integer, lk.Answer>? waits
---@return string? signature
function Session:await(busy_ranks, on_pass)
  local started, last_seen = core.time(), not self.link.is_remote and self.told or nil
  local next_look = started + (last_seen and 0.002 or 0.02)
  while true do
    local may_be_stuck, busy = on_pass(), busy_ranks()
    if #busy == 0 then
      return nil
    end
    screen.show_output(busy)
    if may_be_stuck and core.time() >= next_look then
      local waits, signature = self:find_waits(busy)
      if waits and signature == last_seen and #busy_ranks() == #busy and not self:has_unfinished_inner_task() then
        return waits, signature
      end
      last_seen, next_look = signature, core.time() + math.min(0.03 + (core.time() - started) / 10, 0.2)
    else
      self.link:pump(may_be_stuck and math.min(next_look - core.time(), 0.05) or 0.05)
    end
  end
end

--- A rank that waits runs a later line inside that wait, and reports the wait meanwhile.
---@package
---@return boolean
function Session:has_unfinished_inner_task()
  local depths = {}
  for _, task in ipairs(self.tasks) do
    if not task.answer and not task.is_left then
      if depths[task.rank] == task.depth then
        return true
      end
      depths[task.rank] = task.depth
    end
  end
  return false
end

--- Fails the typed calls on every rank. Later lines get a fresh epoch.
---@package
---@param reason string
---@param interrupts? boolean
function Session:cancel_epoch(reason, interrupts)
  for _, rank in ipairs(self:stopped_ranks()) do
    self.link:ask(rank, { verb = "cancel", epoch = self.epoch, reason = reason, interrupts = interrupts })
  end
  self.is_upset = true
end

--- Waits for the lines that are running, and shows what comes of them.
function Session:settle()
  local interrupted_at
  local waits, signature = self:await(function()
    return self:busy_ranks()
  end, function()
    if core.was_interrupted() and not interrupted_at then
      interrupted_at = core.time()
      self:cancel_epoch("interrupted", true)
    elseif interrupted_at and core.time() > interrupted_at + SILENCE_SECONDS then
      screen.labelled(self:busy_ranks(), "is in a C call that cannot be interrupted, and will answer after it", "note")
      for _, task in ipairs(self.tasks) do
        task.is_left = true
      end
    end
    return not interrupted_at
  end)
  self:show_news()
  if waits and signature ~= self.told then
    screen.fold(waits, "note")
    screen.note("Make the missing call there with @RANKS, or :cancel.")
  end
  self.told = signature
end

--- Runs a user's code on those of the ranks that can.
---@param ranks integer[]
---@param verb string
---@param source string
---@param is_quiet? boolean
---@return lk.Task[]
function Session:run(ranks, verb, source, is_quiet)
  if self.is_upset and #self:busy_ranks() == 0 then
    self:cancel_epoch("an earlier collective failed")
    self.last_epoch, self.is_upset = self.last_epoch + 1, false
    self.epoch = self.last_epoch
  end
  local tasks, absent = {}, {}
  for _, rank in ipairs(ranks) do
    local stop = self.link.stops[rank]
    if stop then
      local task = self.link:ask(rank, { verb = verb, source = source, epoch = self.epoch }) --[[@as lk.Task]]
      task.depth, task.is_quiet = stop.depth, is_quiet
      tasks[#tasks + 1], self.tasks[#self.tasks + 1] = task, task
    else
      absent[rank] = { text = self.link.wires[rank] and "has not paused, so it did not run that" or "has ended" }
    end
  end
  self:settle()
  for rank in next, absent do -- a rank that is known to have ended is news only if nothing else was asked
    absent[rank] = (#tasks == 0 or self.link.wires[rank]) and absent[rank] or nil
  end
  self.has_failed = self.has_failed or #tasks == 0
  screen.fold(absent, "note")
  return tasks
end

--- Makes the waiting calls raise: the typed ones or, if there are none, the script's.
function Session:cancel()
  if #self:busy_ranks(true) > 0 then
    self:cancel_epoch("cancelled")
    return self:settle()
  end
  local waiting = {}
  for rank, wait in next, self.link:ask_all(self:stopped_ranks(), { verb = "wait" }) do
    waiting[rank] = wait.epoch == self.script_epoch and Session.describe_wait(wait) and true or nil
  end
  if not next(waiting) then
    return screen.note("No rank is waiting.")
  end
  self.link:ask_all(self:stopped_ranks(), { verb = "cancel", epoch = self.script_epoch, reason = "cancelled" })
  self.last_epoch = self.last_epoch + 1
  self.script_epoch = self.last_epoch
  screen.labelled(ranges.sorted(waiting), "the script's call will raise when it continues", "note")
end

---@package
---@param plan table
function Session:hold(plan)
  plan.verb = "hold"
  for _, rank in ipairs(self:running_ranks()) do
    self.link:ask(rank, plan)
  end
end

--- Tells every rank where to stop: after one step, which is the furthest that any had begun. A script that takes no
--- steps stops before a collective, and one that gets to neither in time stops where it stands.
---@package
---@return number seconds that this may take
---@return boolean is_awaited some rank had stopped by itself
function Session:plan_pause()
  local step, call, pace, is_awaited = 1, 0, 0, false
  for _, answer in next, self.link:ask_all(self.link:ranks(), { verb = "prepare" }, 1) do
    step, call = math.max(step, answer.steps + 1), math.max(call, answer.calls)
    pace = math.max(pace, answer.step_seconds or 0)
    is_awaited = is_awaited or answer.reason == "breakpoint" or answer.reason == "error"
    self.last_epoch, self.script_epoch = math.max(self.last_epoch, answer.last_epoch), answer.script_epoch
  end
  self.last_epoch = self.last_epoch + 1
  self.epoch = self.last_epoch
  local seconds = is_awaited and HOLD_SECONDS or STEP_SECONDS + 3 * pace
  self:hold(is_awaited and { seconds = seconds, in_wait = true }
    or { seconds = seconds, step = step, call = step == 1 and call or nil })
  return seconds, is_awaited
end

--- Waits until the script has stopped on every rank, or ended. Ctrl-C pauses it.
---@param seconds? number within which it has been told to stop
function Session:await_script(seconds)
  local deadline = seconds and core.time() + seconds + SILENCE_SECONDS
  local function hold_within(grace, in_wait)
    self:hold({ seconds = grace, in_wait = in_wait })
    deadline = core.time() + grace + SILENCE_SECONDS
  end
  local function running_ranks()
    return deadline and core.time() > deadline and {} or self:running_ranks()
  end
  local function on_pass()
    local is_awaited = next(self.link.news.gone) ~= nil
    for _, stop in next, self.link.stops do
      is_awaited = is_awaited or stop.reason == "breakpoint" or stop.reason == "error"
    end
    if core.was_interrupted() then
      if deadline then
        hold_within(0)
      else
        deadline = core.time() + self:plan_pause() + SILENCE_SECONDS
      end
    elseif is_awaited and not deadline then
      hold_within(HOLD_SECONDS, true)
    end
    return deadline ~= nil or next(self.link.stops) ~= nil
  end
  while self:await(running_ranks, on_pass) do
    hold_within(0)
  end
  self:show_news()
  local texts, running = {}, self:running_ranks()
  local places = self.link:locate(running)
  for _, rank in ipairs(running) do
    texts[rank] = { text = "has not paused: it " .. (places[rank] and "is " .. places[rank] or "does not answer") }
  end
  screen.fold(texts, "note")
end

--- Pauses a job that is running, or joins one that has stopped.
---@param only_if_awaited? boolean
---@return boolean paused
function Session:pause(only_if_awaited)
  local seconds, is_awaited = self:plan_pause()
  if only_if_awaited and not is_awaited then
    self:resume({ detaches = true })
    return false
  end
  self:await_script(seconds)
  return true
end

--- For a job that was started with its prompt.
function Session:follow_start()
  self:hold({})
  self:await_script()
end

--- Lets the ranks leave their innermost stops or, if the prompt is leaving, all of them.
---@param request { detaches?: boolean, typed_only?: boolean, is_final?: boolean }
function Session:resume(request)
  if not request.typed_only and #self:busy_ranks(true) > 0 then
    self:cancel_epoch("cancelled, since the script goes on", true)
    self:settle()
  end
  local link, ranks = self.link, self.link:ranks()
  for rank, stop in next, link.stops do
    stop.depth = stop.depth - (request.typed_only and stop.depth == 1 and 0 or 1)
    link.stops[rank] = request.typed_only and stop or nil
  end
  request.verb, request.epoch = "continue", self.script_epoch
  self.is_upset = self.is_upset or not request.typed_only -- the ranks close the epoch as they go on
  link:ask_all(ranks, request, 1)
end

---@param link lk.Link
---@return lk.Session
local function new(link)
  return setmetatable({
    link = link,
    targets = ranges.parse("all", link.size),
    tasks = {},
    has_failed = false,
    epoch = 1,
    last_epoch = 1,
    script_epoch = 0,
  }, Session)
end

return new
