--- The prompt's wires to the ranks of a job. What comes from a rank is only ever read as data.
local core = require("lockstep.core")
local ranges = require("lockstep.shell.ranges")
local screen = require("lockstep.shell.client.screen")
local serialise = require("lockstep.dist.serialise")

--- A request, and in time its answer.
---@class lk.Ticket
---@field rank integer
---@field answer? table

---@class lk.StopEvent
---@field reason lk.StopReason
---@field detail? string
---@field place? string
---@field steps integer
---@field depth integer how many stops the rank is in

---@class lk.Link
---@field size integer
---@field is_remote boolean some rank is on another host
---@field wires table<integer, lk.Wire> of the ranks that are still there
---@field stops table<integer, lk.StopEvent> of those that have stopped
---@field news { stopped: table<integer, lk.StopEvent>, gone: table<integer, true> } for the reader to empty
---@field places table<integer, string>
---@field endings table<integer, string> how ranks went, as far as that is known
---@field package tickets table<integer, lk.Ticket>
---@field package overdue table<integer, lk.Ticket> by rank
---@field package last_id integer
---@field package has_backlog? boolean
local Link = {}
Link.__index = Link

local PATIENCE_SECONDS = 5

---@param rank integer
---@param request table
---@return lk.Ticket
function Link:ask(rank, request)
  local ticket = { rank = rank }
  self.last_id = self.last_id + 1
  self.tickets[self.last_id], request.id = ticket, self.last_id
  if self.wires[rank] then
    self.wires[rank]:send("message", assert(serialise.encode(request)))
  else
    ticket.answer = { gone = true }
  end
  return ticket
end

---@package
---@param rank integer
function Link:lose(rank)
  self.wires[rank]:close()
  self.wires[rank], self.stops[rank], self.news.gone[rank] = nil, nil, true
  for id, ticket in next, self.tickets do
    if ticket.rank == rank then
      ticket.answer, self.tickets[id] = { gone = true }, nil
    end
  end
end

---@package
---@param rank integer
---@param message table
function Link:take_message(rank, message)
  local ticket = self.tickets[message.id]
  if message.event == "stopped" then
    self.stops[rank], self.news.stopped[rank] = message, message
  elseif ticket and ticket.rank == rank then
    ticket.answer, self.tickets[message.id] = message.answer, nil
  end
end

---@param body string of a frame of listeners
---@return string[] listeners of every rank
local function split_listeners(body)
  local listeners = {}
  for line in body:gmatch("\n([^\n]+)") do
    listeners[#listeners + 1] = line
  end
  return listeners
end

---@package
---@param listeners string[]
function Link:note_endings(listeners)
  for index, listener in ipairs(listeners) do
    self.endings[index - 1] = self.endings[index - 1] or listener:match("^ended (.+)")
  end
end

--- Takes what has come from the ranks, waiting for something if there is nothing.
---@param seconds number
---@param input_too? boolean
---@return boolean has_input
function Link:pump(seconds, input_too)
  local wires = {}
  for _, wire in next, self.wires do
    wires[#wires + 1] = wire
  end
  local has_input = core.await_wires(wires, self.has_backlog and 0 or seconds, input_too)
  self.has_backlog = false
  for rank, wire in next, self.wires do
    local deadline = core.time() + 0.02 -- a rank that prints without end must not keep the others waiting
    for kind, body in wire.receive, wire do
      if kind == "message" then
        self:take_message(rank, serialise.decode(body))
      elseif kind == "output" then
        screen.take_output(rank, body)
      elseif kind == "place" then
        self.places[rank] = body
      elseif kind == "listeners" then
        self:note_endings(split_listeners(body))
      elseif kind == "busy" then
        error("another prompt is attached to this job", 0)
      elseif kind == "closed" then
        self:lose(rank)
        break
      end
      if kind == "output" and core.time() > deadline then
        self.has_backlog = true
        break
      end
    end
  end
  return has_input
end

--- The answers that come in time, by rank.
---@param ranks integer[]
---@param request table
---@param seconds? number
---@return table<integer, table>
function Link:ask_all(ranks, request, seconds)
  local tickets, answers, deadline = {}, {}, core.time() + (seconds or PATIENCE_SECONDS)
  for i, rank in ipairs(ranks) do
    tickets[i] = self:ask(rank, request)
  end
  for _, ticket in ipairs(tickets) do
    while not ticket.answer and core.time() < deadline do
      self:pump(math.min(deadline - core.time(), 0.1))
    end
    self.overdue[ticket.rank] = not ticket.answer and ticket or nil
    answers[ticket.rank] = ticket.answer and not ticket.answer.gone and ticket.answer or nil
  end
  return answers
end

--- Whether a rank has yet to answer what `ask_all` gave up on.
---@param rank integer
---@return boolean
function Link:is_behind(rank)
  return self.overdue[rank] ~= nil and not self.overdue[rank].answer
end

--- Where these ranks' scripts are. A thread of each answers, so this works in the middle of a long C call.
---@param ranks integer[]
---@return table<integer, string>
function Link:locate(ranks)
  local deadline = core.time() + 1
  self.places = {}
  for _, rank in ipairs(ranks) do
    self.wires[rank]:send("place")
  end
  for _, rank in ipairs(ranks) do
    while self.wires[rank] and not self.places[rank] and core.time() < deadline do
      self:pump(0.1)
    end
  end
  return self.places
end

--- Asks the others how these ranks went, which a launcher learns a moment after the prompt does.
---@param ranks integer[]
function Link:learn_endings(ranks)
  local deadline = core.time() + 0.5
  for _, rank in ipairs(ranks) do
    while not self.endings[rank] and next(self.wires) and core.time() < deadline do
      for _, wire in next, self.wires do
        wire:send("listeners")
      end
      core.sleep(0.01)
      self:pump(0)
    end
  end
end

--- The ranks that are still there.
---@return integer[]
function Link:ranks()
  return ranges.sorted(self.wires)
end

---@param wire lk.Wire
---@return integer? rank of the one that answers
---@return string[] listeners of every rank
local function read_listeners(wire)
  wire:send("listeners")
  local deadline = core.time() + PATIENCE_SECONDS
  while core.time() < deadline do
    local kind, body = wire:receive()
    if kind == "listeners" then
      return math.tointeger(body:match("^%d+")), split_listeners(body)
    elseif kind == "busy" then
      error("another prompt is attached to this job", 0)
    elseif kind == "closed" then
      break
    elseif not kind then
      core.await_wires({ wire }, 0.1)
    end
  end
  return nil, {}
end

---@package
---@param rank integer
---@param listener string
---@return boolean is_settled
function Link:connect(rank, listener)
  local kind, name, port = listener:match("^(%a+) ?(%S*) ?(%d*)")
  if kind == "closed" or kind == "remote" and (os.getenv("LOCKSTEP_TOKEN") or "") == "" then
    error(("rank %d is on another host, and a prompt reaches other hosts only with LOCKSTEP_TOKEN set, for the job and "
      .. "for the prompt"):format(rank), 0)
  elseif kind == "local" or kind == "remote" then
    local wire, problem = core.connect(name, math.tointeger(port))
    self.wires[rank], self.is_remote = wire, self.is_remote or kind == "remote"
    if problem and problem:find("TOKEN") then
      error(problem, 0)
    elseif problem then
      screen.note("cannot reach rank %d: %s", rank, problem)
    end
  end
  return kind ~= "unknown"
end

--- Connects to every rank of a job, by way of any one. Nil if the job has ended.
---@param job lk.RunningJob
---@param seconds number how long to wait for ranks that have yet to listen
---@return lk.Link?
return function(job, seconds)
  local entrance, problem
  for _, listener in ipairs(job.listeners) do
    if not entrance then
      entrance, problem = core.connect(listener)
    end
  end
  if not entrance then
    return problem and problem:find("TOKEN") and error(problem, 0) or nil
  end
  local self = setmetatable({
    wires = {},
    stops = {},
    places = {},
    endings = {},
    tickets = {},
    overdue = {},
    last_id = 0,
    is_remote = false,
    news = { stopped = {}, gone = {} },
  }, Link)
  local settled, deadline = {}, core.time() + seconds
  while true do
    local own, listeners = read_listeners(entrance)
    if not own then
      return nil
    end
    self.size, self.wires[own], settled[own] = #listeners, entrance, true
    self:note_endings(listeners)
    local missing = {}
    for rank = 0, self.size - 1 do
      settled[rank] = settled[rank] or self:connect(rank, listeners[rank + 1])
      missing[#missing + 1] = not settled[rank] and rank or nil
    end
    if #missing == 0 then
      return self
    elseif core.time() > deadline or core.was_interrupted() then
      error(("%s did not open to the prompt"):format(ranges.name(missing)), 0)
    end
    core.sleep(0.002)
  end
end
