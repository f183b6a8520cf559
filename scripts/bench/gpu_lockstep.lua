-- Lockstep's side of gpu.lua: gpu_lockstep.lua DEVICE SECONDS "KIND VARIANT SIZE..."...
-- Prints `result SECONDS_A_STEP` for each. gpu_pytorch.py does the same, function for function.
package.path = (arg[0]:match("^(.*)/") or ".") .. "/../train/?.lua;" .. package.path
local GPT = require("gpt.model")
local lk = require("lockstep")
local resnet = require("resnet")
local time_gpt_script = require("gpt_script")
local nn, F, optim = lk.nn, lk.nn.functional, lk.optim

local BLOCKS = 5
local WARM_UP = 3 -- a captured step is replayed from its third call

local SIXTEENTHS = { 16, 14, 15, 11, 13, 9, 12, 10 } -- of the full length, for a step whose length varies

local device, seconds = arg[1], assert(tonumber(arg[2]))

--- Against torch.compile too, this side's best is to be captured.
---@param variant string "eager", "varying", "captured" or "compiled"
---@param model lk.Module
---@param loss_of fun(inputs: lk.Tensor, labels: lk.Tensor): lk.Tensor
---@param inputs lk.Tensor
---@param labels lk.Tensor
---@return function
local function training_step(variant, model, loss_of, inputs, labels)
  local optimizer = optim.AdamW(model:to(device):parameters(), { lr = 1e-4 })
  local function train(x, y)
    optimizer:zero_grad()
    loss_of(x, y):backward()
    optimizer:step()
  end
  inputs, labels = inputs:to(device), labels:to(device)
  if variant == "varying" then -- one of each length, so that every call does the same work
    return function()
      for _, sixteenths in ipairs(SIXTEENTHS) do
        local length = inputs:size(2) * sixteenths // 16
        train(inputs:narrow(2, 1, length), labels:narrow(2, 1, length))
      end
    end
  end
  local step = variant == "eager" and train or lk.capture(train)
  return function() step(inputs, labels) end
end

--- Each builds a step from a workload's variant and sizes, or gives the time of one.
---@type table<string, fun(variant: string, ...: integer): function|number>
local kinds = {}

function kinds.perceptron(variant, batch, ...)
  local widths, layers = { ... }, {}
  for index = 2, #widths do
    layers[#layers + 1] = nn.Linear(widths[index - 1], widths[index])
    layers[#layers + 1] = index < #widths and nn.ReLU() or nil
  end
  local model = nn.Sequential(table.unpack(layers))
  return training_step(variant, model, function(x, y) return F.cross_entropy(model(x), y) end,
    lk.randn({ batch, widths[1] }), lk.randint(0, widths[#widths], { batch }))
end

---@param length integer
---@param vocabulary integer
---@param width integer
---@param heads integer
---@param blocks integer
---@return GPT
local function gpt2(length, vocabulary, width, heads, blocks)
  return GPT(GPT.config({
    vocab_size = vocabulary,
    n_positions = length,
    n_embd = width,
    n_head = heads,
    n_layer = blocks,
    embd_pdrop = 0,
    attn_pdrop = 0,
    resid_pdrop = 0,
  }))
end

function kinds.gpt2(variant, batch, length, vocabulary, ...)
  local model = gpt2(length, vocabulary, ...)
  local function loss_of(ids, labels)
    local _ <close> = lk.autocast("bfloat16")
    return F.cross_entropy(model(ids, false, true):flatten(1, 2), labels:flatten())
  end
  local shape = { batch, length }
  return training_step(variant, model, loss_of, lk.randint(0, vocabulary, shape), lk.randint(0, vocabulary, shape))
end

function kinds.gpt2_script(_, batch, ...)
  return time_gpt_script(gpt2(...), batch, device, seconds)
end

function kinds.resnet(variant, batch, side, width, ...)
  local channels_last = { memory_format = "channels_last" }
  local model, inputs = resnet(width, { ... }):to(channels_last), lk.randn({ batch, 3, side, side }):to(channels_last)
  local function loss_of(images, labels)
    local _ <close> = lk.autocast("bfloat16")
    return F.cross_entropy(model(images), labels)
  end
  return training_step(variant, model, loss_of, inputs, lk.randint(0, 1000, { batch }))
end

---@param dtype string
---@param ... integer
---@return lk.Tensor
local function random(dtype, ...)
  return lk.randn({ ... }, { device = device, dtype = dtype })
end

function kinds.copy(...)
  local x, y = random(...), random(...)
  return function() y:copy_(x) end
end

function kinds.add(...)
  local x, y = random(...), random(...)
  return function() return x + y end
end

function kinds.gelu(...)
  local x = random(...)
  return function() return F.gelu(x, { approximate = "tanh" }) end
end

function kinds.layer_norm(dtype, rows, columns)
  local x, weight, bias = random(dtype, rows, columns), random(dtype, columns), random(dtype, columns)
  return function() return F.layer_norm(x, { columns }, weight, bias) end
end

function kinds.softmax(...)
  local x = random(...)
  return function() return x:softmax(-1) end
end

function kinds.adamw(...)
  local parameter = nn.Parameter(random(...))
  parameter.grad = random(...)
  local optimizer = optim.AdamW({ parameter })
  return function() optimizer:step() end
end

---@param step function
---@param count integer
---@return number
local function time_block(step, count)
  local started = lk.time()
  for _ = 1, count do
    step()
  end
  lk.synchronize()
  return lk.time() - started
end

--- The median of several blocks.
---@param step function
---@return number
local function time_step(step)
  time_block(step, WARM_UP)
  local count, times = 1, {}
  while time_block(step, count) < seconds / BLOCKS / 1.5 do
    count = count * 2
  end
  for block = 1, BLOCKS do
    times[block] = time_block(step, count) / count
  end
  table.sort(times)
  return times[(BLOCKS + 1) // 2]
end

for index = 3, #arg do
  local words = {}
  for word in arg[index]:gmatch("%S+") do
    words[#words + 1] = tonumber(word) or word
  end
  do
    local step = kinds[words[1]](table.unpack(words, 2))
    print(("result %g"):format(type(step) == "function" and time_step(step) or step))
    io.stdout:flush()
  end
  collectgarbage()
  lk.empty_cache(device)
end
