--- Writes a checkpoint's file on rank 0, which asks the other ranks for their own tensors one piece at a time.
local collectives = require("lockstep.dist.collectives")
local defer = require("lockstep.defer")
local file = require("lockstep.checkpoint.file")
local groups = require("lockstep.dist.groups")
local ops = require("lockstep.ops")
local pieces = require("lockstep.checkpoint.pieces")
local together = require("lockstep.checkpoint.together")

local NAME = "save_checkpoint"

--- A report lists what a rank other than 0 has that differs from rank 0's.
---@class lk.CheckpointReport
---@field part lk.CheckpointPart
---@field tensors { name: string, shape: integer[], dtype: string }[]

--- A request holds a tensor's place in the report and the number of a piece, or zeros at the end. The answer is the
--- request again and then the piece, or zeros alone if the sender has failed.
---@class lk.Exchange
---@field request lk.Tensor
---@field buffer fun(dtype: string, piece: lk.Piece): lk.Tensor

--- Cutting a tensor again for each of its pieces would take quadratic time.
---@return fun(about: { shape: integer[] }, number: integer): lk.Piece
local function piece_finder()
  local last, list = nil, {}
  return function(about, number)
    if not rawequal(about, last) then
      last, list = about, pieces.of(about.shape)
    end
    return list[number]
  end
end

---@param exchange lk.Exchange
---@param report lk.CheckpointReport
---@param tensors table<string, lk.Tensor>
local function serve(exchange, report, tensors)
  local request, find_piece, failure = exchange.request, piece_finder(), nil
  local function stage(place, number)
    local about = report.tensors[place]
    local piece = find_piece(about, number)
    local view, buffer = pieces.view(tensors[about.name], piece), exchange.buffer(about.dtype, piece)
    buffer:view(view.shape):copy_(view)
    return buffer
  end
  while collectives.recv(request, 0)[1]:item() > 0 do
    local staged, result = pcall(stage, request[1]:item(), request[2]:item())
    collectives.send(staged and request or request:zero_(), 0)
    if staged then
      collectives.send(result, 0)
    else
      failure = result
    end
  end
  if failure then
    error(failure, 0)
  end
end

---@param exchange lk.Exchange
---@param path string
---@param reports lk.CheckpointReport[]
---@param tensors table<string, lk.Tensor>
local function write(exchange, path, reports, tensors)
  local request, find_piece, has_sender_failed = exchange.request, piece_finder(), false
  local _ <close> = defer(function()
    for sender = 1, #reports - 1 do
      if #reports[sender + 1].tensors > 0 then
        collectives.send(request:zero_(), sender)
      end
    end
  end)
  local parts, outline, remote = {}, {}, {}
  for name, tensor in next, tensors do
    outline[name] = tensor
  end
  for member, report in ipairs(reports) do
    parts[member] = report.part
    for place, about in ipairs(report.tensors) do
      local name = file.name_for_rank(about.name, member - 1)
      outline[name], remote[name] = pieces.outline(about), { sender = member - 1, place = place }
    end
  end
  local written, failure = pcall(file.write, path, parts, outline, function(name, number)
    local piece, source = find_piece(outline[name], number), remote[name]
    if not source then
      return #piece.rows == 0 and tensors[name] or pieces.view(tensors[name], piece)
    end
    local buffer = exchange.buffer(outline[name].dtype, piece)
    request[1]:fill_(source.place)
    request[2]:fill_(number)
    collectives.send(request, source.sender)
    has_sender_failed = collectives.recv(request, source.sender)[1]:item() == 0
    assert(not has_sender_failed)
    return collectives.recv(buffer, source.sender)
  end)
  if not written and not has_sender_failed then -- the sender gives its own reason
    error(failure, 0)
  end
end

--- This is collective.
---@param path string
---@param reports lk.CheckpointReport[] for each rank. Rank 0's lists no tensors
---@param tensors table<string, lk.Tensor> this rank's
return function(path, reports, tensors)
  local rank, exchange = groups.world():rank(), {}
  together.run(NAME, "making room", function()
    local passing = {}
    for _, report in ipairs(rank == 0 and reports or { reports[rank + 1] }) do
      table.move(report.tensors, 1, #report.tensors, #passing + 1, passing)
    end
    exchange = { request = ops.zeros({ 2 }, { dtype = "int64", device = "cpu" }), buffer = pieces.buffers(passing) }
  end)
  together.run(NAME, "writing the file", function()
    if rank == 0 then
      write(exchange, path, reports, tensors)
    elseif #reports[rank + 1].tensors > 0 then
      serve(exchange, reports[rank + 1], tensors)
    end
  end)
end
