--- Defines F.interpolate, which resamples each dimension after the channels in turn.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local ops = require("lockstep.ops")
local read_settings = require("lockstep.settings")
local sizes_kind = require("lockstep.nn.sizes_kind")

local NAME = "interpolate"

---@class lk.InterpolationMode
---@field filter? string as F.resample calls it
---@field antialiased? string the filter with antialias
---@field dims? integer how many dimensions it resizes, if it cannot take any number
---@field aligns? boolean it takes align_corners

---@type table<string, lk.InterpolationMode>
local MODES = {
  nearest = { filter = "nearest" },
  ["nearest-exact"] = { filter = "nearest-exact" },
  linear = { filter = "linear", dims = 1, aligns = true },
  bilinear = { filter = "linear", antialiased = "linear-antialias", dims = 2, aligns = true },
  trilinear = { filter = "linear", dims = 3, aligns = true },
  bicubic = { filter = "cubic", antialiased = "cubic-antialias", dims = 2, aligns = true },
  lanczos = { antialiased = "lanczos", dims = 2 },
  ["inter-area"] = { filter = "box", dims = 2 },
  area = { filter = "" },
}

local SHAPES = { "length", "height, width", "depth, height, width" }

local size = { "size", sizes_kind(nil, check.positive_integer) }
local scale_factor = { "scale_factor", sizes_kind(nil, check.range("a positive number", 1e-308, 1e308)) }

local SETTINGS = {
  size,
  scale_factor,
  { "mode", check.string, default = "nearest" },
  { "align_corners", check.boolean },
  { "recompute_scale_factor", check.boolean },
  { "antialias", check.boolean },
}

local mode_kind = check.one_of("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "lanczos",
  "area", "inter-area")

---@param x lk.Tensor
---@param given table<string, any>
---@return string filter
local function choose_filter(x, given)
  local mode, dims = MODES[check.argument(NAME, "mode", given.mode, mode_kind)], x:dim() - 2
  if not SHAPES[dims] or dims ~= (mode.dims or dims) then
    errors.raise(NAME, 'mode "%s" needs shape [batch, channels, %s]%s, got [%s]', given.mode, SHAPES[mode.dims or 2],
      mode.dims and "" or ", or one with a dimension more or less", table.concat(x.shape, ", "))
  elseif not x:is_floating_point() and x.dtype ~= "uint8" then
    errors.raise(NAME, "expected a floating-point or uint8 input, got %s", x.dtype)
  elseif given.align_corners and not mode.aligns then
    errors.raise(NAME, 'mode "%s" cannot align the corners; the linear modes and "bicubic" can', given.mode)
  elseif given.antialias and not mode.antialiased then
    errors.raise(NAME, 'antialias needs mode "bilinear", "bicubic" or "lanczos", got "%s"', given.mode)
  elseif not given.antialias and not mode.filter then
    errors.raise(NAME, 'mode "%s" needs antialias = true', given.mode)
  end
  return assert(given.antialias and mode.antialiased or mode.filter)
end

---@param x lk.Tensor
---@param given table<string, any>
---@return integer[] sizes
---@return number[] factors empty if the sizes alone decide where the outputs lie
local function choose_sizes(x, given)
  local key, dims = given.size and "size" or "scale_factor", x:dim() - 2
  local wanted, sizes, factors = given[key], {}, {}
  if (given.size == nil) == (given.scale_factor == nil) then
    errors.raise(NAME, "give either size or scale_factor")
  elseif given.size and given.recompute_scale_factor then
    errors.raise(NAME, "recompute_scale_factor needs scale_factor, and not size")
  elseif type(wanted) == "table" and #wanted ~= dims then
    errors.raise(NAME, "an input of shape [%s] has %d dimensions after its channels, but %s has %d entries",
      table.concat(x.shape, ", "), dims, key, #wanted)
  end
  for i = 1, dims do
    local value, old = type(wanted) == "table" and wanted[i] or wanted, x:size(i + 2)
    local new = given.size and value or math.floor(old * (value + 0.0))
    if old == 0 or new < 1 or new >= 2 ^ 31 then
      errors.raise(NAME, "dimension %d of shape [%s] cannot be resized to %s", i + 2, table.concat(x.shape, ", "), new)
    end
    sizes[i] = math.tointeger(new)
    factors[i] = not given.size and not given.recompute_scale_factor and value or nil
  end
  return sizes, factors
end

---@param x lk.Tensor
---@return lk.Tensor
local function widened(x)
  return x.dtype == "float64" and x or x:to("float32")
end

--- Pillow and PyTorch bring an image of bytes back to bytes after each dimension, which cuts off any overshoot.
---@param y lk.Tensor
---@param x lk.Tensor
---@return lk.Tensor
local function rounded_like(y, x)
  return x.dtype == "uint8" and (y + 0.5):clamp_(0, 255):floor_() or y
end

---@param x lk.Tensor
---@param filter string
---@param sizes integer[]
---@param factors number[]
---@param align_corners boolean?
---@return lk.Tensor
local function resample(x, filter, sizes, factors, align_corners)
  if filter == "box" and sizes[1] == x:size(3) and sizes[2] == x:size(4) then
    return x:clone()
  end
  for i = 1, filter == "nearest" and #sizes == 2 and 2 or 0 do -- PyTorch's kernel for images has these two shortcuts
    factors[i] = sizes[i] ~= x:size(i + 2) and sizes[i] ~= 2 * x:size(i + 2) and factors[i] or nil
  end
  for i = 1, filter == "box" and 2 or 0 do
    filter = (factors[i] or sizes[i] / x:size(i + 2)) > 1 and "narrow-box" or filter
  end
  local y = widened(x)
  for i = #sizes, 1, -1 do
    local is_unchanged = sizes[i] == x:size(i + 2) and ((factors[i] or 1) == 1 or filter:find("antialias")
      or filter == "lanczos")
    if not is_unchanged then
      y = ops.resample(y, i + 2, sizes[i], filter, { scale_factor = factors[i], align_corners = align_corners })
      y = filter:find("box") and i > 1 and y or rounded_like(y, x) -- OpenCV rounds only once
    end
  end
  return rawequal(y, x) and x:clone() or y
end

---@class lk.functional
local F = {}

--- Resizes the 1 to 3 dimensions after the channels. mode may also be "nearest-exact", "linear", "bilinear",
--- "trilinear", "bicubic", "lanczos", "area" or "inter-area".
---@usage F.interpolate(x, size, { scale_factor, mode = "nearest", align_corners, recompute_scale_factor, antialias })
---@param x lk.Tensor
---@param ... any the settings, in order or in a last table
---@return lk.Tensor
function F.interpolate(x, ...)
  local given = read_settings(NAME, SETTINGS, ...)
  local filter = choose_filter(check.argument(NAME, "the input", x, check.tensor), given)
  local sizes, factors = choose_sizes(x, given)
  local y
  if given.mode == "area" then
    y = rounded_like(ops[("adaptive_avg_pool%dd"):format(#sizes)](widened(x), sizes), x)
  else
    y = resample(x, filter, sizes, factors, given.align_corners)
  end
  return core.is_autocast_enabled() and x.dtype ~= "uint8" and widened(y) or y:to(x.dtype)
end

--- PyTorch's older name for interpolate.
---@usage F.upsample(x, size, { scale_factor, mode = "nearest", align_corners, recompute_scale_factor, antialias })
---@param x lk.Tensor
---@return lk.Tensor
function F.upsample(x, ...)
  return F.interpolate(x, ...)
end

--- interpolate, with mode "nearest".
---@usage F.upsample_nearest(x, size, { scale_factor })
---@param x lk.Tensor
---@return lk.Tensor
function F.upsample_nearest(x, ...)
  return F.interpolate(x, read_settings("upsample_nearest", { size, scale_factor }, ...))
end

--- interpolate, with mode "bilinear" and aligned corners.
---@usage F.upsample_bilinear(x, size, { scale_factor })
---@param x lk.Tensor
---@return lk.Tensor
function F.upsample_bilinear(x, ...)
  local given = read_settings("upsample_bilinear", { size, scale_factor }, ...)
  return F.interpolate(x, given.size, given.scale_factor, "bilinear", true)
end

return errors.export(F)
