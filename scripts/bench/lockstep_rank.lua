-- One rank of Lockstep's side: lockstep_rank.lua SECONDS KIND SIZE... [OPTION=VALUE...]
-- Rank 0 prints `result SECONDS_A_STEP PEAK_KIB`. With 0 seconds there is one step, cold.
-- pytorch_rank.py does the same, function for function.
local lk = require("lockstep")
local nn, F, optim, dist = lk.nn, lk.nn.functional, lk.optim, lk.dist

local BLOCKS = 9

local device = dist.device()

local sizes, options = {}, {}
for index = 3, #arg do
  local name, value = arg[index]:match("^(.-)=(.*)")
  if name then
    options[name] = value
  else
    sizes[#sizes + 1] = math.tointeger(tonumber(arg[index]))
  end
end

---@param module lk.Module
---@param inputs lk.Tensor
---@param labels lk.Tensor
---@return function
local function training_step(module, inputs, labels)
  local model = module:to(device)
  if dist.world_size() > 1 then
    model = nn.DDP(model, { find_unused_parameters = options.find_unused_parameters == "true" })
  end
  local optimizer = optim.AdamW(model:parameters(), { lr = 1e-3 })
  inputs, labels = inputs:to(device), labels:to(device)
  return function()
    optimizer:zero_grad()
    F.cross_entropy(model(inputs), labels):backward()
    optimizer:step()
  end
end

local Block = nn.Module:extend("Block")

function Block:init(width, heads)
  self.heads = heads
  self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
  self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU({ approximate = "tanh" }),
    nn.Linear(4 * width, width))
end

function Block:forward(x)
  local batch, length, width = table.unpack(x.shape)
  local qkv = self.qkv(self.norm(x)):chunk(3, 3)
  for index, part in ipairs(qkv) do
    qkv[index] = part:view({ batch, length, self.heads, width // self.heads }):transpose(2, 3)
  end
  local y = F.scaled_dot_product_attention(qkv[1], qkv[2], qkv[3], { is_causal = true })
  x = x + self.out(y:transpose(2, 3):reshape({ batch, length, width }))
  return x + self.mlp(x)
end

local Transformer = nn.Module:extend("Transformer")

function Transformer:init(length, vocabulary, width, heads, blocks)
  self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(lk.zeros({ length, width }))
  local layers = {}
  for index = 1, blocks do
    layers[index] = Block(width, heads)
  end
  self.blocks = nn.Sequential(table.unpack(layers))
  self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
end

function Transformer:forward(ids)
  return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions))):flatten(1, 2)
end

--- Each builds a step from a workload's sizes.
---@type table<string, fun(...: integer): function>
local kinds = {}

function kinds.all_reduce(bytes)
  local values = lk.zeros({ bytes // 4 }, { device = device })
  return function()
    dist.all_reduce(values)
  end
end

function kinds.perceptron(batch, ...)
  local widths, layers = { ... }, {}
  for index = 2, #widths do
    layers[#layers + 1] = nn.Linear(widths[index - 1], widths[index])
    layers[#layers + 1] = index < #widths and nn.ReLU() or nil
  end
  return training_step(nn.Sequential(table.unpack(layers)), lk.randn({ batch, widths[1] }),
    lk.randint(0, widths[#widths], { batch }))
end

function kinds.convnet(batch)
  local function stage(inputs, outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, { padding = 1 }), nn.BatchNorm2d(outputs), nn.ReLU(),
      nn.MaxPool2d(2))
  end
  local module = nn.Sequential(stage(1, 32), stage(32, 64), nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(),
    nn.Linear(128, 10))
  return training_step(module, lk.randn({ batch, 1, 28, 28 }), lk.randint(0, 10, { batch }))
end

function kinds.transformer(batch, length, vocabulary, ...)
  return training_step(Transformer(length, vocabulary, ...), lk.randint(0, vocabulary, { batch, length }),
    lk.randint(0, vocabulary, { batch * length }))
end

---@param value number
---@return number
local function largest_of_ranks(value)
  return dist.all_reduce(lk.tensor(value, { dtype = "float64", device = device }), { op = "max" }):item()
end

--- Every rank gets the same answer, and so takes the same number of steps next.
---@param step function
---@param count integer
---@return number
local function time_block(step, count)
  local started = lk.time()
  for _ = 1, count do
    step()
  end
  lk.synchronize()
  return largest_of_ranks(lk.time() - started)
end

--- The median of several blocks. Finding the length of a block is the warm-up.
---@param step function
---@param seconds number
---@return number
local function time_step(step, seconds)
  local cold = time_block(step, 1)
  if seconds == 0 then
    return cold
  end
  time_block(step, 1)
  local count = 1
  while time_block(step, count) < seconds / BLOCKS / 1.5 do
    count = count * 2
  end
  local times = {}
  for block = 1, BLOCKS do
    times[block] = time_block(step, count) / count
  end
  table.sort(times)
  return times[(BLOCKS + 1) // 2]
end

---@return number
local function peak_resident_kib()
  local status <close> = assert(io.open("/proc/self/status"))
  return assert(tonumber(status:read("a"):match("VmHWM:%s*(%d+)")))
end

lk.set_num_threads(math.tointeger(tonumber(options.threads)) or 1)
local step_seconds = time_step(kinds[arg[2]](table.unpack(sizes)), assert(tonumber(arg[1])))
local peak = largest_of_ranks(peak_resident_kib())
if dist.rank() == 0 then
  print(("result %g %.0f"):format(step_seconds, peak))
end
