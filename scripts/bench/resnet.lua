-- A ResNet of bottleneck blocks, as torchvision lays it out. A width of 64 with 3, 4, 6 and 3 blocks is ResNet-50.
local nn = require("lockstep").nn

---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride integer
---@return lk.Module
local function convolution(inputs, outputs, size, stride)
  return nn.Sequential(nn.Conv2d(inputs, outputs, size, { stride = stride, padding = size // 2, bias = false }),
    nn.BatchNorm2d(outputs))
end

local Bottleneck = nn.Module:extend("Bottleneck")

function Bottleneck:init(inputs, width, stride)
  self.body = nn.Sequential(convolution(inputs, width, 1, 1), nn.ReLU(), convolution(width, width, 3, stride),
    nn.ReLU(), convolution(width, 4 * width, 1, 1))
  self.shortcut = inputs ~= 4 * width and convolution(inputs, 4 * width, 1, stride) or nn.Identity()
end

function Bottleneck:forward(x)
  return (self.body(x) + self.shortcut(x)):relu()
end

---@param width integer
---@param stages integer[] the blocks in each
---@return lk.Module
return function(width, stages)
  local layers, inputs = { convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1) }, width
  for stage, blocks in ipairs(stages) do
    for block = 1, blocks do
      layers[#layers + 1] = Bottleneck(inputs, width, stage > 1 and block == 1 and 2 or 1)
      inputs = 4 * width
    end
    width = 2 * width
  end
  return nn.Sequential(nn.Sequential(layers), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
end
