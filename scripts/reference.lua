-- Writes the Lua reference, from what the shell's :help reads. From the repository's root:
--   build/bin/lockstep scripts/reference.lua [FILE]    FILE is docs/reference.md unless given
local core = require("lockstep.core")
local help = require("lockstep.help")
local namespaces = require("lockstep.help.namespaces")

local HEAD = [[
# Lua reference

<!-- Made by `build/bin/lockstep scripts/reference.lua`. Change the declarations, not this page. -->

`lk` is `require "lockstep"`. `nn`, `optim` and `dist` are its fields, and `F` is `nn.functional`. A name before a colon
stands for any such object: `x` for a tensor, `opt` for an optimizer. The shell gives the same text for `:help NAME`.

Braces are a last table of options. Where no default is shown, a flag is off and the rest are PyTorch's. Ops, and most
layers, initialisers and schedules, take any argument by name in that table. Dimensions
[count from 1](pytorch.md#counting).
]]

--- A title, the prefixes of its namespaces, and what there is to say of them all.
---@type [string, string[], string?][]
local SECTIONS = {
  {
    "Ops",
    { "op" },
    "An op that starts from a tensor is also a method: `lk.sum(x, 1)` is `x:sum(1)`. One marked * also has a method "
    .. "that works in place, and ends in `_`. See [tensors](tensors.md).",
  },
  {
    "Other methods of tensors",
    { "x:" },
    "The fields are `shape`, `ndim`, `dtype`, `device`, `requires_grad`, `is_leaf`, `grad`, `grad_fn`, `T` and `data`.",
  },
  {
    "Scopes, files, memory and time",
    { "lk." },
    "`lk.version` is a string. So is each dtype: `lk.float32`, `lk.long` and PyTorch's other names stand for them.",
  },
  { "Autograd", { "lk.autograd.", "ctx:" }, "`ctx.needs_input_grad` has a boolean for each argument of `forward`." },
  { "Functions of layers", { "F." } },
  { "Layers", { "nn.", "nn.SyncBatchNorm.", "nn.Transformer." }, "See [training](training.md)." },
  { "Methods of modules", { "module:", "seq:", "list:", "dict:", "norm:", "lstm:" } },
  {
    "Initialisers and utilities",
    { "nn.init.", "nn.utils.", "nn.utils.parametrizations." },
    "They need no `lk.no_grad`.",
  },
  { "DDP", { "ddp:" }, "`ddp.module` is the wrapped model. See [the reducer](reducer.md)." },
  { "The steps of DataParallel", { "nn.parallel." } },
  { "Optimizers", { "optim.", "opt:" }, "The settings in `opt.param_groups` may change between steps." },
  { "Schedules", { "optim.lr_scheduler.", "schedule:" } },
  { "Averages of weights", { "optim.swa_utils.", "averaged:" }, "See [training](training.md#averaging-weights)." },
  {
    "Ranks and collectives",
    { "dist.", "work:", "sigterm:" },
    "`group` is `dist.group.WORLD` unless given. See [collectives](clusters.md#collectives).",
  },
  { "Stores", { "store:" }, "See [clusters](clusters.md#stores)." },
  { "Data", { "lk.data.", "loader:", "tokens:" }, "See [file formats](files.md)." },
  { "Progress and logs", { "lk.console.", "progress:", "log:" } },
  { "JSON", { "json." }, '`json` is `require "lockstep.json"`, and `json.null` stands for null.' },
  {
    "Testing",
    { "testing." },
    '`testing` is `require "lockstep.testing"`. See [examples](install.md#testing-your-own-code).',
  },
}

local op_of, is_op_name = {}, {}
for _, op in ipairs(core.ops) do
  op_of[op.call], op_of[op.strict_call or op.call], is_op_name[op.name] = op, op, true
end

--- Outside code spans, Markdown would take these characters for its own.
---@param text string
---@return string
local function escaped(text)
  local plain = text:gsub("\n", " "):gsub("([^`]*)(`?[^`]*`?)", function(prose, code)
    return prose:gsub("[*<]", "\\%0") .. code
  end)
  return (plain:gsub("|", "\\|"))
end

--- A function that has several names is described under the first.
---@type table<any, string>
local first_names = {}

---@param name string
---@param value any
---@return string
local function row(name, value)
  if first_names[value] then
    return ("| `%s` | The same as `%s`. |"):format(name, first_names[value])
  end
  first_names[value] = name
  local found, op = help.describe(value, name), op_of[value]
  local results = found.results and found.results ~= "tensor" and " -> " .. found.results or ""
  local mark = op and is_op_name[op.name .. "_"] and " *" or ""
  return ("| %s%s | %s |"):format(escaped("`" .. name .. found.usage .. results .. "`"), mark, escaped(found.text))
end

--- The names and values of each prefix. lk's ops go under "op", where they also stand for their methods.
local entries = { op = {} }
for _, namespace in ipairs(namespaces) do
  local prefix = namespace.prefix
  entries[prefix] = {}
  for _, key in ipairs(help.callables(namespace)) do
    local value = namespace.members[key]
    if not (prefix == "x:" and op_of[value] and is_op_name[key:gsub("_$", "")]) then
      table.insert(entries[prefix == "lk." and op_of[value] and "op" or prefix], { prefix .. key, value })
    end
  end
end

local links, body = {}, {}
for i, section in ipairs(SECTIONS) do
  local title, prefixes, about = section[1], section[2], section[3]
  links[i] = ("[%s](#%s)"):format(title, title:lower():gsub(",", ""):gsub(" ", "-"))
  body[#body + 1] = ("\n## %s\n\n%s| Call | Does |\n|---|---|"):format(title, about and about .. "\n\n" or "")
  for _, prefix in ipairs(prefixes) do
    for _, entry in ipairs(entries[prefix]) do
      body[#body + 1] = row(entry[1], entry[2])
    end
    entries[prefix] = nil
  end
end
assert(next(entries) == nil, ("no section has the names that begin %s"):format(next(entries)))

local file <close> = assert(io.open(arg[1] or "docs/reference.md", "w"))
assert(file:write(HEAD, "\n", table.concat(links, " ·\n"), "\n", table.concat(body, "\n"), "\n"))
