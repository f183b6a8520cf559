--- Defines LSTM and GRU. A layer projects the inputs of all time steps in one product, and then steps through them.
local Module = require("lockstep.nn.module")
local check = require("lockstep.check")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local uniform_parameter = require("lockstep.nn.uniform_parameter")

local SETTINGS = {
  { "input_size", check.positive_integer, required = true },
  { "hidden_size", check.positive_integer, required = true },
  { "num_layers", check.range("a positive integer, at most 10000", 1, 10000, true), default = 1 },
  { "bias", check.boolean, default = true },
  { "batch_first", check.boolean, default = false },
  { "dropout", check.probability, default = 0 },
  { "bidirectional", check.boolean, default = false },
  { "device", check.string },
  { "dtype", check.string },
}

--- A state is a list: { h } or { h, c }. Weights are looked up by name in each forward, so a replica uses its own.
---@class lk.Recurrent: lk.Module
---@field gates integer
---@field state_names string[]
---@field cell fun(from_input: lk.Tensor, from_hidden: lk.Tensor, state: lk.Tensor[]): lk.Tensor[]
local Recurrent = Module:extend("Recurrent")

---@param self lk.Recurrent
---@return integer
local function directions(self)
  return self.bidirectional and 2 or 1
end

--- Returns the ending of the names of one layer's weights.
---@param layer integer
---@param direction integer
---@return string
local function suffix(layer, direction)
  return ("_l%d%s"):format(layer - 1, direction == 2 and "_reverse" or "")
end

function Recurrent:init(...)
  local given = read_settings(self.class_name, SETTINGS, ...)
  self.input_size, self.hidden_size = math.tointeger(given.input_size), math.tointeger(given.hidden_size)
  self.num_layers, self.bias, self.dropout = math.tointeger(given.num_layers), given.bias, given.dropout
  self.batch_first, self.bidirectional = given.batch_first, given.bidirectional
  if self.dropout > 0 and self.num_layers == 1 then
    errors.warn("%s: dropout acts between layers, so with num_layers = 1 it does nothing", self.class_name)
  end
  local rows = self.gates * self.hidden_size
  local function initial(shape)
    return uniform_parameter(shape, self.hidden_size, given)
  end
  for layer = 1, self.num_layers do
    for direction = 1, directions(self) do
      local width = layer == 1 and self.input_size or directions(self) * self.hidden_size
      local ending = suffix(layer, direction)
      self["weight_ih" .. ending] = initial({ rows, width })
      self["weight_hh" .. ending] = initial({ rows, self.hidden_size })
      if self.bias then
        self["bias_ih" .. ending] = initial({ rows })
        self["bias_hh" .. ending] = initial({ rows })
      end
    end
  end
end

--- Ported scripts call this. There is no packed copy of the weights to refresh.
function Recurrent.flatten_parameters() end

--- Returns the input as [time, batch, features].
---@param self lk.Recurrent
---@param x lk.Tensor
---@return lk.Tensor
local function time_major(self, x)
  local dims = check.argument(self.class_name, "the input", x, check.tensor):dim()
  if dims ~= 2 and dims ~= 3 or x:size(-1) ~= self.input_size then
    local leading = self.batch_first and "batch, time" or "time, batch"
    errors.raise(self.class_name, "expected shape [%s, %d] or [time, %d], got [%s]", leading, self.input_size,
      self.input_size, table.concat(x.shape, ", "))
  end
  local sequence = dims == 2 and x:unsqueeze(2) or self.batch_first and x:transpose(1, 2) or x
  if #sequence == 0 then
    errors.raise(self.class_name, "an input of shape [%s] has no time steps", table.concat(x.shape, ", "))
  end
  return sequence
end

--- Returns each part of the state as [layers × directions, batch, hidden].
---@param self lk.Recurrent
---@param sequence lk.Tensor
---@param batched boolean
---@param ... lk.Tensor|lk.Tensor[]|nil
---@return lk.Tensor[]
local function initial_state(self, sequence, batched, ...)
  local first, second = ...
  local given = type(first) == "table" and second == nil and first or { ... }
  local shape = { self.num_layers * directions(self), sequence:size(2), self.hidden_size }
  local expected = table.concat(batched and shape or { shape[1], shape[3] }, ", ")
  for key in next, given do
    if not self.state_names[key] then
      errors.raise(self.class_name, "takes the input and, as its initial state, only %s",
        table.concat(self.state_names, " and "))
    end
  end
  local state = {}
  for i, name in ipairs(self.state_names) do
    local part = given[i] --[[@as lk.Tensor]]
    if next(given) == nil then
      part = ops.zeros(shape, { dtype = sequence.dtype, device = sequence.device })
    elseif table.concat(check.argument(self.class_name, name, part, check.tensor).shape, ", ") ~= expected then
      errors.raise(self.class_name, "expected %s of shape [%s], got [%s]", name, expected,
        table.concat(part.shape, ", "))
    elseif part.dtype ~= sequence.dtype then
      errors.raise(self.class_name, "the input is %s, but %s is %s", sequence.dtype, name, part.dtype)
    end
    state[i] = part:reshape(shape)
  end
  return state
end

--- Runs one layer in one direction.
---@param self lk.Recurrent
---@param layer integer
---@param direction integer
---@param sequence lk.Tensor
---@param state lk.Tensor[]
---@return lk.Tensor outputs
---@return lk.Tensor[] state
local function sweep(self, layer, direction, sequence, state)
  local ending = suffix(layer, direction)
  local from_inputs = ops.linear(sequence, self["weight_ih" .. ending], self["bias_ih" .. ending]):unbind(1)
  local weight, bias, outputs = self["weight_hh" .. ending], self["bias_hh" .. ending], {}
  for step = 1, #from_inputs do
    local time = direction == 1 and step or #from_inputs + 1 - step
    state = self.cell(from_inputs[time], ops.linear(state[1], weight, bias), state)
    outputs[time] = state[1]
  end
  return ops.stack(outputs), state
end

---@param x lk.Tensor
---@param ... lk.Tensor|lk.Tensor[]|nil the initial state; zeros if left out
---@return lk.Tensor output
---@return lk.Tensor ... the final state
function Recurrent:forward(x, ...)
  local sequence = time_major(self, x)
  local batched = x:dim() == 3
  local initial, finals = initial_state(self, sequence, batched, ...), {}
  for layer = 1, self.num_layers do
    local outputs = {}
    if layer > 1 then
      sequence = ops.dropout(sequence, self.dropout, self.training)
    end
    for direction = 1, directions(self) do
      local row, state = #finals + 1, {}
      for i, part in ipairs(initial) do
        state[i] = part[row]
      end
      outputs[direction], finals[row] = sweep(self, layer, direction, sequence, state)
    end
    sequence = self.bidirectional and ops.cat(outputs, 3) or outputs[1]
  end

  local results = { not batched and sequence:squeeze(2) or self.batch_first and sequence:transpose(1, 2) or sequence }
  for i = 1, #initial do
    local rows = {}
    for row, state in ipairs(finals) do
      rows[row] = state[i]
    end
    results[i + 1] = batched and ops.stack(rows) or ops.cat(rows)
  end
  return table.unpack(results)
end

---@return string
function Recurrent:extra_repr()
  local shown = { ("%d, %d"):format(self.input_size, self.hidden_size) }
  for _, setting in ipairs(SETTINGS) do
    if setting.default ~= nil and self[setting[1]] ~= setting.default then
      shown[#shown + 1] = ("%s = %s"):format(setting[1], self[setting[1]])
    end
  end
  return table.concat(shown, ", ")
end

--- `output, h, c = lstm(x, h, c)`. The state may be left out, or be one list. An x of two dimensions is one sequence.
---@usage nn.LSTM(input_size, hidden_size, { num_layers = 1, bias = true, batch_first, dropout = 0, bidirectional,
---  device, dtype })
local LSTM = Recurrent:extend("LSTM")
LSTM.gates, LSTM.state_names = 4, { "h", "c" }

function LSTM.cell(from_input, from_hidden, state)
  local input, forget, candidate, output = table.unpack((from_input + from_hidden):chunk(4, 2))
  local c = forget:sigmoid() * state[2] + input:sigmoid() * candidate:tanh()
  return { output:sigmoid() * c:tanh(), c }
end

--- `output, h = gru(x, h)`. The state may be left out. An x of two dimensions is one sequence.
---@usage nn.GRU(input_size, hidden_size, { num_layers = 1, bias = true, batch_first, dropout = 0, bidirectional,
---  device, dtype })
local GRU = Recurrent:extend("GRU")
GRU.gates, GRU.state_names = 3, { "h" }

function GRU.cell(from_input, from_hidden, state)
  local x, h = from_input:chunk(3, 2), from_hidden:chunk(3, 2)
  local reset, update = (x[1] + h[1]):sigmoid(), (x[2] + h[2]):sigmoid()
  local candidate = (x[3] + reset * h[3]):tanh()
  return { candidate + update * (state[1] - candidate) }
end

return { LSTM = LSTM, GRU = GRU }
