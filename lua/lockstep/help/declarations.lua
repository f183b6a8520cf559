--- Reads help from an op's declaration, and from the comment above a Lua function or class.
local parse_signature = require("lockstep.signature")

local declarations = {}

---@class lk.Help
---@field usage string the arguments, in brackets
---@field text? string
---@field results? string
---@field parameters? string[] what the annotations add about each

--- Writes an op's signature as a Lua call. Parameters that can be given only by name go in a table.
---@param op lk.Op
---@param is_method boolean
---@return lk.Help
function declarations.of_op(op, is_method)
  local parameters, results = parse_signature(op.signature)
  local positional, options = {}, {}
  for i = is_method and 2 or 1, #parameters do
    local parameter = parameters[i]
    table.insert(parameter.by_name_only and options or positional,
      parameter.name .. (parameter.default and " = " .. parameter.default or ""))
  end
  positional[#positional + 1] = #options > 0 and "{ " .. table.concat(options, ", ") .. " }" or nil
  return { usage = "(" .. table.concat(positional, ", ") .. ")", text = op.help, results = results }
end

---@param source string
---@return string[]
local function read_lines(source)
  local file <close> = source:find("^@") and io.open(source:sub(2)) or nil
  local lines = {}
  for line in (file and file:read("a") or ""):gmatch("([^\n]*)\n") do
    lines[#lines + 1] = line
  end
  return lines
end

--- Reads the comment that ends above a line.
---@param lines string[]
---@param line integer
---@return string prose
---@return string[] parameters those whose annotations say more than a plain type
---@return string? options the names in the type of the parameter `options`, as a table
local function comment_above(lines, line)
  local prose, parameters, options = {}, {}, nil
  for above = line - 1, 1, -1 do
    local text = (lines[above] or ""):match("^%s*%-%-+ ?(.*)$")
    if not text then
      break
    elseif text:find("^@param [%w_.]+%?? .*[{ ]") then
      table.insert(parameters, 1, (text:sub(8):gsub("lk%.", "")))
      options = options or text:match("^@param options%?? [^{]*(%b{})")
    elseif text:find("^@usage ") then
      while (prose[1] or ""):find("^ ") do -- Indented lines after a usage line continue it.
        table.remove(prose, 1)
      end
    elseif not text:find("^@") then
      table.insert(prose, 1, text)
    end
  end
  return table.concat(prose, "\n"), parameters, options and (options:gsub("%b<>", ""):gsub("%??: [^ ,]+", ""))
end

--- Returns the Lua function inside the C wrapper that errors.export puts around a public function.
---@param fn function
---@return function
local function unwrapped(fn)
  local _, inner = debug.getupvalue(fn, 1)
  return debug.getinfo(fn, "S").what == "C" and type(inner) == "function" and inner or fn
end

---@param fn function
---@param class_name? string of the class whose `init` this is
---@return lk.Help
function declarations.of_function(fn, class_name)
  fn = unwrapped(fn)
  local info, names = debug.getinfo(fn, "Su"), {}
  local lines = read_lines(info.source)
  local text, parameters, options = comment_above(lines, info.linedefined)
  for i = 1, info.nparams do
    local name = debug.getlocal(fn, i)
    names[#names + 1] = name == "options" and options or name ~= "self" and name or nil
  end
  names[#names + 1] = info.isvararg and not (lines[info.linedefined + 1] or ""):find("check.nothing") and "..." or nil
  for line, source in ipairs(class_name and lines or {}) do
    local of_class = source:find(':extend("' .. class_name .. '")', 1, true) and comment_above(lines, line)
    text = of_class ~= "" and of_class or text
  end
  return { usage = "(" .. table.concat(names, ", ") .. ")", text = text, parameters = text ~= "" and parameters or nil }
end

return declarations
