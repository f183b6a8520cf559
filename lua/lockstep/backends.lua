--- PyTorch's switches for NVIDIA's libraries, as in `lk.backends.cuda.matmul.allow_tf32 = true`. Assigning to any
--- other name is an error, since a misspelt switch would otherwise do nothing.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

---@class lk.Switch
---@field kind lk.Kind
---@field get fun(): any
---@field set fun(value: any)

--- Makes a switch that is `on` while all these libraries may use TF32.
---@param kind lk.Kind
---@param on any
---@param off any
---@param ... lk.Library
---@return lk.Switch
local function tf32_switch(kind, on, off, ...)
  local libraries = { ... }
  return {
    kind = kind,
    get = function()
      for _, library in ipairs(libraries) do
        if core.get_precision(library) == "highest" then
          return off
        end
      end
      return on
    end,
    set = function(value)
      for _, library in ipairs(libraries) do
        core.set_precision(library, value == on and "high" or "highest")
      end
    end,
  }
end

---@param library lk.Library
---@return lk.Switch
local function allow_tf32(library)
  return tf32_switch(check.boolean, true, false, library)
end

---@param ... lk.Library
---@return lk.Switch
local function fp32_precision(...)
  return tf32_switch(check.one_of("ieee", "tf32", "none"), "tf32", "ieee", ...)
end

--- Makes a switch that only permits something which Lockstep never does, so that either value is honoured.
---@param value boolean
---@return lk.Switch
local function permission(value)
  return {
    kind = check.boolean,
    get = function()
      return value
    end,
    set = function(new)
      value = new
    end,
  }
end

---@param path string
---@param switches table<string, lk.Switch>
---@param parts? table<string, table>
---@return table
local function section(path, switches, parts)
  return setmetatable({}, {
    __index = function(_, name)
      if switches[name] then
        return switches[name].get()
      end
      return parts and parts[name]
    end,
    __newindex = function(_, name, value)
      local switch, names = switches[name], {}
      if switch then
        return switch.set(check.argument(path, name, value, switch.kind))
      end
      for known in next, switches do
        names[#names + 1] = known
      end
      table.sort(names)
      errors.raise(path, "there is no switch '%s'%s", tostring(name),
        names[1] and "; it has " .. table.concat(names, ", ") or "")
    end,
  })
end

---@class lk.backends
---@field fp32_precision "ieee"|"tf32"
---@field cuda { matmul: { allow_tf32: boolean, fp32_precision: "ieee"|"tf32" } }
---@field cudnn { allow_tf32: boolean, benchmark: boolean, deterministic: boolean, conv: table }
local backends = section("lk.backends", { fp32_precision = fp32_precision("matmul", "convolution") }, {
  cuda = section("lk.backends.cuda", {}, {
    matmul = section("lk.backends.cuda.matmul", {
      allow_tf32 = allow_tf32("matmul"),
      fp32_precision = fp32_precision("matmul"),
      allow_bf16_reduced_precision_reduction = permission(false),
      allow_fp16_reduced_precision_reduction = permission(false),
    }),
  }),
  cudnn = section("lk.backends.cudnn", {
    allow_tf32 = allow_tf32("convolution"),
    fp32_precision = fp32_precision("convolution"),
    benchmark = permission(false),
    deterministic = permission(true),
  }, { conv = section("lk.backends.cudnn.conv", { fp32_precision = fp32_precision("convolution") }) }),
})

return backends
