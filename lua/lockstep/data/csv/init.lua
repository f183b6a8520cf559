--- Reads numeric CSV as people save it. Whatever could be read in two ways is an error that names the row and an
--- option.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")
local layout = require("lockstep.data.csv.layout")
local numerals = require("lockstep.data.csv.numerals")
local records = require("lockstep.data.csv.records")
local summaries = require("lockstep.data.csv.summaries")
local text = require("lockstep.data.csv.text")

local NAME = "read_csv"
local BLOCK = 4096 -- values that are packed at a time
local EXACT = 1 << 24 -- float32 holds every integer up to here

local DTYPES = {
  float32 = { code = "f", least = -0x1.ffffffp127, most = 0x1.ffffffp127 },
  float64 = { code = "d", least = -0x1.fffffffffffffp1023, most = 0x1.fffffffffffffp1023 },
  int64 = { code = "i8", least = math.mininteger, most = math.maxinteger, whole = true },
  int32 = { code = "i4", least = -(1 << 31), most = (1 << 31) - 1, whole = true },
  uint8 = { code = "B", least = 0, most = 255, whole = true },
}

local OPTIONS = {
  delimiter = check.one_of(",", ";", "\t", "|", " "),
  decimal = check.one_of(".", ","),
  header = check.kind("a boolean, or the header's row", function(value)
    return type(value) == "boolean" or check.positive_integer.accepts(value)
  end),
  skip_rows = check.count,
  columns = check.list,
  missing = check.kind("a number", function(value)
    return type(value) == "number"
  end),
  empty_rows = check.one_of("skip", "keep"),
  summary_rows = check.one_of("skip", "keep"),
  dtype = check.one_of("float32", "float64", "int64", "int32", "uint8"),
  return_header = check.boolean,
}

---@class lk.CsvReader
---@field found lk.CsvLayout
---@field options table
---@field columns integer[] places among a row's fields
---@field decimal? string once it is known
---@field may_group? boolean the other mark is known to separate thousands

---@param found lk.CsvLayout
---@param column string
---@return integer
local function place_of(found, column)
  local names, matches = layout.names(found) or {}, {}
  for place, name in ipairs(names) do
    matches[#matches + 1] = name == column and place or nil
  end
  if #names == 0 then
    errors.raise(NAME, "%s has no header to find '%s' in", found.path, column)
  elseif #matches == 0 then
    local suggestion = errors.suggest(column, names)
    errors.raise(NAME, "%s has no column '%s'%s", found.path, column,
      suggestion ~= "" and suggestion or "; it has " .. table.concat(names, ", "):sub(1, 200))
  elseif #matches > 1 then
    layout.refuse(found, found.headers[1].row, "two columns are named '%s'; give its place", column)
  end
  return matches[1]
end

---@param found lk.CsvLayout
---@param wanted? (string|integer)[]
---@return integer[]
local function choose_columns(found, wanted)
  local columns, width = {}, found.last - found.first + 1
  local place_kind = check.range(("a name, or a place from 1 to %d"):format(width), 1, width, true)
  for i = 1, wanted and #wanted or width do
    local column = (wanted or {})[i] or i
    columns[i] = type(column) == "string" and place_of(found, column)
      or found.first - 1 + math.floor(check.argument(NAME, "a column", column --[[@as integer]], place_kind))
  end
  return columns
end

--- Returns the decimal mark of the first field that can have only one, and that also has groups of digits if those are
--- sought.
---@param reader lk.CsvReader
---@param needs_groups boolean
---@return string?
local function find_mark(reader, needs_groups)
  local found = reader.found
  for _, fields in text.rows(found.source, found.delimiter, found.first_row - 1) do
    for _, column in ipairs(reader.columns) do
      local mark, grouped = numerals.shown_mark(fields[column] or "")
      if mark and (grouped or not needs_groups) then
        return mark
      end
    end
  end
end

--- Reads a field that tonumber might misread. Returns its value, or nil and why it has none.
---@param reader lk.CsvReader
---@param field string
---@return number?, string?
local function value_of(reader, field)
  if numerals.is_missing(field) then
    return reader.options.missing, "is a missing value; give missing = 0 / 0, or another number, to stand for it"
  elseif not numerals.is_number(field) and summaries.is_labelled({ field }) then
    return nil, 'is not a number; give summary_rows = "skip" to leave out such a row, or columns to leave a column out'
  elseif not numerals.is_number(field) then
    return nil, "is not a number; give columns to leave a column out, or header or skip_rows for a row above the data"
  elseif not field:find("[.,]") then
    return (numerals.read(field, "."))
  end
  local delimiter = reader.found.delimiter
  local is_point_usual = (delimiter == "," or delimiter == text.SPACES) and not field:find(",", 1, true)
  reader.decimal = reader.decimal or find_mark(reader, false) or is_point_usual and "." or nil
  if not reader.decimal then
    return nil, 'is ambiguous, since its mark may separate thousands; give decimal = "." or decimal = ","'
  end
  local value, grouped = numerals.read(field, reader.decimal)
  reader.may_group = reader.may_group or grouped and find_mark(reader, true) == reader.decimal
  if grouped and not reader.may_group then
    return nil, ("is ambiguous, since other values have %q as their decimal mark; give decimal = %q if this one "
      .. "separates thousands"):format(reader.decimal, reader.decimal)
  end
  return value, ("does not have %q as its decimal mark, as the other values do"):format(reader.decimal)
end

---@param found lk.CsvLayout
---@param row integer
---@param fields string[]
local function check_width(found, row, fields)
  if #fields == found.last and found.first == 1 then
    return
  end
  local first, last = text.extent(fields)
  if #fields < found.last or first < found.first or last > found.last then
    layout.refuse(found, row, "it has %d fields, but the table that begins in row %d has %d",
      math.max(last, math.min(#fields, found.last)) - math.min(first, found.first) + 1, found.first_row,
      found.last - found.first + 1)
  end
end

---@param kind table one of DTYPES
---@param value number
---@param field string
---@return boolean
local function fits(kind, value, field)
  if value < kind.least or value > kind.most then
    return not kind.whole and not field:find("%d") -- it is spelt as an infinity
  end
  -- A larger float may have lost digits that the text had.
  return not kind.whole or math.type(value) == "integer" or value % 1 == 0 and math.abs(value) < 2 ^ 53
end

--- Rounding a fraction is what floats are for, but a count, an id or a time must keep its whole part.
---@param dtype? string as the script gave it: float32 by name accepts the rounding
---@param value number beyond 2^24
---@param field string
---@return string? problem
local function find_lost_digits(dtype, value, field)
  local is_long = math.type(value) == "integer" and value + 0.0 ~= value
  if dtype == "float64" and is_long then
    return 'would lose digits in float64; give dtype = "int64", or columns to leave it out'
  elseif dtype or math.abs(value) == math.huge then
    return nil
  end
  local rounded, mantissa = ("f"):unpack(("f"):pack(value)), field:match("^(.-)0*[eE]")
  local is_measurement = mantissa and (value % 1 ~= 0 or math.abs(value) > 2 ^ 53 or #mantissa:gsub("%D", "") <= 7)
  if rounded == value or is_measurement then
    return nil
  end
  return ('would become %.0f in float32; give dtype = "%s" to keep it, or dtype = "float32" to round it')
    :format(rounded, is_long and "int64" or "float64")
end

---@param found lk.CsvLayout
---@param row integer
---@param label string
local function refuse_summary(found, row, label)
  layout.refuse(found, row, "%s, and not like data; %s, or summary_rows = \"keep\" if it is data",
    label == "" and "it has no label and looks like a total" or ("%q looks like a summary"):format(label),
    label == "" and "label it Total and give summary_rows = \"skip\"" or 'give summary_rows = "skip"')
end

---@param reader lk.CsvReader
---@return lk.Tensor
local function read_values(reader)
  local found, options, dtype = reader.found, reader.options, reader.options.dtype or "float32"
  local kind, blocks, values, count, rows, last_row = DTYPES[dtype], {}, {}, 0, 0, 0
  local may_be_hex = found.source:find("0x", 1, true) or found.source:find("0X", 1, true) -- which tonumber accepts
  local finder, own = not options.summary_rows and summaries.finder(found, reader.columns), {}
  local function pack_values()
    blocks[#blocks + 1], count = kind.code:rep(count):pack(table.unpack(values, 1, count)), 0
  end
  records(found, options, function(row, fields)
    if options.summary_rows == "skip" and summaries.is_labelled(fields) then
      return
    end
    check_width(found, row, fields)
    for i, column in ipairs(reader.columns) do
      local field = fields[column]
      local value, problem = not may_be_hex and tonumber(field), nil
      if not value or reader.decimal ~= "." and math.type(value) == "float" then
        value, problem = value_of(reader, field)
      end
      if value and not fits(kind, value, field) then
        value, problem = nil, "cannot be held in " .. dtype
      elseif value and (value > EXACT or value < -EXACT) and not numerals.is_missing(field) then
        problem = find_lost_digits(options.dtype, value, field)
        value = not problem and value or nil
      end
      if not value then
        layout.refuse(found, row, "%q in column %d %s", field:sub(1, 40), column - found.first + 1, problem)
      end
      count = count + 1
      values[count], own[i] = value, value
      if count == BLOCK then
        pack_values()
      end
    end
    local summary = finder and finder:add(fields, own)
    if summary then
      refuse_summary(found, row, summary)
    end
    rows, last_row = rows + 1, row
  end)
  if finder and finder.if_last then
    refuse_summary(found, last_row, finder.if_last)
  end
  pack_values()
  return core.from_bytes(table.concat(blocks), { rows, #reader.columns }, dtype)
end

---@param path string
---@return string
local function read_text(path)
  local source = text.normalise(core.read_text(NAME, path))
  if source:find("\0", 1, true) then
    errors.raise(NAME, "%s is not text: it may be a workbook, or UTF-16 with no byte-order mark", path)
  elseif source == "" and (path == "/dev/stdin" or path:find("^/dev/fd/")) and core.job_rank() > 0 then
    errors.raise(NAME, "%s is empty on rank %d, since only one rank can read a pipe; read it on rank 0, and send the "
      .. "table with dist.broadcast_object", path, core.job_rank())
  end
  return source
end

--- A tensor on the CPU, with a row for each of the file's. docs/files.md has the options.
---@usage lk.data.read_csv(path, { delimiter, decimal, header, skip_rows, columns, missing, empty_rows, summary_rows,
---  dtype, return_header })
---@param path string
---@param options? table
---@return lk.Tensor values
---@return string[]? names only on request, and nil if the file has no header
return function(path, options)
  check.argument(NAME, "the path", path, check.string)
  local given = check.options(NAME, options, OPTIONS)
  local found = layout.find(path, read_text(path), given)
  local columns = choose_columns(found, given.columns)
  local values = read_values({
    found = found,
    options = given,
    columns = columns,
    decimal = given.decimal,
    may_group = given.decimal ~= nil,
  })
  if not given.return_header then
    return values
  end
  local header, names = layout.names(found), {}
  for i, column in ipairs(columns) do
    names[i] = header and header[column]
  end
  return values, header and names
end
