--- Implements :save, which writes the typed lines as a script that calls lk.session.
local ranges = require("lockstep.shell.ranges")

---@class lk.Transcript
---@field size integer
---@field script? string[] its path and arguments
---@field is_replayable boolean false if lines were typed in the middle of a script
---@field package entries { source: string, tasks: lk.Task[] }[]
local Transcript = {}
Transcript.__index = Transcript

local HEADING = "-- Lines from a Lockstep prompt."

--- Tells whether saving to this path would overwrite anything but an earlier save.
---@param path string
---@return boolean
function Transcript.would_destroy(path)
  local file <close> = io.open(path, "r")
  local start = file and file:seek("set") and file:read(#HEADING) -- A pipe or a terminal cannot seek.
  return start ~= nil and start ~= HEADING
end

---@param source string
---@param tasks lk.Task[]
function Transcript:add(source, tasks)
  self.entries[#self.entries + 1] = { source = source, tasks = tasks }
end

---@param text string
---@return string
local function quoted(text)
  local level = ""
  while (text .. "]"):find("]" .. level .. "]", 1, true) do
    level = level .. "="
  end
  return ("[%s[%s]%s]"):format(level, text, level)
end

--- Formats one entry, to be replayed on the ranks that finished it. It would hang on a rank where it was cancelled,
--- interrupted or refused.
---@param entry { source: string, tasks: lk.Task[] }
---@param size integer
---@param is_last boolean
---@return string
local function entry_text(entry, size, is_last)
  local ranks, failure = {}, nil
  for _, task in ipairs(entry.tasks) do
    local answer = task.answer or { gone = true }
    local message = answer.failed and answer.text:match("^[^\n]*"):gsub("^prompt:%d+: ", "")
    local is_fault = is_last and message and message:find("mismatch")
    local is_left_out = answer.gone
      or message and (message:find("interrupted$") or answer.collective_failed and not is_fault)
    ranks[#ranks + 1] = not is_left_out and task.rank or nil
    failure = failure or not is_left_out and message and message:gsub(" %(call %d+ among.*", "") or nil
  end
  if #ranks == 0 then
    return "-- did not finish: " .. entry.source:gsub("\n", "\n  -- ")
  end
  local line = quoted(#ranks < size and ("@%s %s"):format(ranges.format(ranks), entry.source) or entry.source)
  return failure and ("{ %s, fails = %q },"):format(line, failure) or line .. ","
end

---@param seed integer
---@return string
function Transcript:text(seed)
  local lines = {
    ("%s Replay them with `lockstep repro` or `lockstep run -n %d`."):format(HEADING, self.size),
    'local lk = require "lockstep"',
    "",
    "return lk.session {",
    ("  ranks = %d,\n  seed = %d,"):format(self.size, seed),
  }
  if self.script then
    local words = {}
    for i, word in ipairs(self.script) do
      words[i] = ("%q"):format(word)
    end
    lines[#lines + 1] = ("  script = { %s },"):format(table.concat(words, ", "))
  end
  for i, entry in ipairs(self.entries) do
    lines[#lines + 1] = "  " .. entry_text(entry, self.size, i == #self.entries)
  end
  return table.concat(lines, "\n") .. "\n}\n"
end

---@param size integer
---@param script? string[]
---@return lk.Transcript
return function(size, script)
  return setmetatable({ size = size, script = script, is_replayable = true, entries = {} }, Transcript)
end
