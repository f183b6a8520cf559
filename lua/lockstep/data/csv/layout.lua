--- Finds the table in a CSV file: its delimiter, its header, its first row and its columns.
local errors = require("lockstep.errors")
local numerals = require("lockstep.data.csv.numerals")
local text = require("lockstep.data.csv.text")

local layout = {}

local SAMPLE = 100 -- rows that have a say in the delimiter
local DELIMITERS = { "\t", ";", "|", "," } -- a comma may be part of a number, so it comes last

---@class lk.CsvLayout
---@field path string
---@field source string
---@field delimiter string
---@field first_row integer of the data
---@field body_row integer the same, or earlier if empty rows there may be data
---@field has_spacers boolean empty rows stand above the header, so the file has them for its looks
---@field first integer the table's leftmost column, since a spreadsheet may save empty ones beside it
---@field last integer
---@field headers { row: integer, fields: string[] }[] the rows that could be its header

---@param found lk.CsvLayout
---@param row integer
---@param format string
function layout.refuse(found, row, format, ...)
  errors.raise("read_csv", "%s, row %d: %s", found.path, row, format:format(...))
end

---@param fields string[]
---@param accepts fun(field: string): any
---@return integer
local function count(fields, accepts)
  local accepted = 0
  for _, field in ipairs(fields) do
    accepted = accepted + (accepts(field) and 1 or 0)
  end
  return accepted
end

--- Returns the delimiter that sets numbers apart in most rows. Titles come first, so a later row wins a tie.
---@param source string
---@param skipped integer
---@return string
local function find_delimiter(source, skipped)
  local counts, best, at, row, counted = {}, text.SPACES, 1, 0, 0
  while at <= #source and counted < SAMPLE do
    local line, choice = source:match("^[^\n]*", at), nil
    at, row = at + #line + 1, row + 1
    for _, delimiter in ipairs(row > skipped and DELIMITERS or {}) do
      local _, fields = text.rows(line, delimiter, 0)()
      choice = choice or fields and #fields > 1 and count(fields, numerals.is_number) > 0 and delimiter or nil
    end
    choice = choice or row > skipped and line:find('^[ "]*[+-]?%.?%d') and text.SPACES
    if choice then
      counts[choice], counted = (counts[choice] or 0) + 1, counted + 1
      best = counts[choice] >= (counts[best] or 0) and choice or best
    end
  end
  -- In one column with decimal commas, the whole numbers have none.
  return best == text.SPACES and (counts[","] or 0) > 0 and not source:find("%d +[+-]?%d") and "," or best
end

--- Returns the rows above the data, which begins where a field is first a number or stands for a missing one.
---@param found lk.CsvLayout
---@param skipped integer
---@param header? boolean|integer
---@return { row: integer, fields: string[] }[] above
---@return string[] first_fields
local function find_data(found, skipped, header)
  local above = {}
  for row, fields in text.rows(found.source, found.delimiter, skipped) do
    local is_data = header == false or count(fields, function(field)
      return numerals.is_number(field) or #field > 1 and numerals.is_missing(field)
    end) > 0
    if is_data and not (header and #above == 0) then
      found.first_row = row
      return above, fields
    end
    above[#above + 1] = { row = row, fields = fields }
  end
  errors.raise("read_csv", "%s has no row with a number in it%s", found.path,
    #above > 0 and (", and its last begins %q"):format(above[#above].fields[1]:sub(1, 40)) or "")
  return above, {}
end

--- A row whose numbers are all missing is still data, if it stands between a header and the first number.
---@param found lk.CsvLayout
---@param above { row: integer, fields: string[] }[] loses those rows
---@param fields string[] of the first row that has a number
---@param is_named boolean the script has said that the first of `above` is the header
local function take_back_missing_rows(found, above, fields, is_named)
  ---@param other string[]
  local function lacks_numbers(other)
    for column, field in ipairs(fields) do
      if numerals.is_number(field) and not (other[column] and numerals.is_missing(other[column])) then
        return false
      end
    end
    return true
  end
  if count(fields, numerals.is_number) == 0 then
    return
  end
  local header = #above
  while header > (is_named and 1 or 0) and lacks_numbers(above[header].fields) do
    header = header - 1
  end
  local is_all_marks = above[header + 1] and count(above[header + 1].fields, numerals.is_missing) == #fields
  if is_all_marks or header > 0 and #above[header].fields == #fields then
    for i = #above, header + 1, -1 do
      found.first_row, above[i] = above[i].row, nil
    end
  end
end

--- A header spans the data's columns, and perhaps more whose first values are missing.
---@param found lk.CsvLayout
---@param above { row: integer, fields: string[] }[]
---@param fields string[] of the first row of data
---@param is_named boolean the script has said that the first of `above` is the header
local function find_columns(found, above, fields, is_named)
  local first, last = text.extent(fields)
  local misfit
  for _, candidate in ipairs(is_named and { above[1] } or above) do
    local from, to, filled = text.extent(candidate.fields)
    if to >= last and to <= #fields and (filled > 1 or from >= first) then
      found.headers[#found.headers + 1] = candidate
      found.first, found.last = math.min(found.first or first, from), math.max(found.last or last, to)
    elseif filled > 1 or is_named then
      misfit = candidate
    end
  end
  if misfit and #found.headers == 0 then
    layout.refuse(found, misfit.row, "it has %d fields, but the data in row %d has %d; for a title, give skip_rows",
      select(2, text.extent(misfit.fields)), found.first_row, last)
  end
  found.first, found.last = found.first or first, found.last or last
end

--- "1,5" is two numbers, or one. A header of two names decides it, and so does any row that is not one number.
---@param found lk.CsvLayout
local function check_comma_separates(found)
  local example
  for row, fields in text.rows(found.source, ",", found.first_row - 1) do
    local joined = table.concat(fields, ",")
    if #fields > 2 or not numerals.read(joined, ",") then
      return
    end
    example = example or #fields == 2 and { row, joined } or nil
  end
  if example and not (found.headers[1] and found.last == 2) then
    layout.refuse(found, example[1], '%s is ambiguous: give delimiter = "," if it is two numbers, or decimal = "," if '
      .. "it is one", example[2])
  end
end

--- Returns the first of the row's whole numbers and how many there are, if it has no other numbers and they count up by
--- one.
---@param fields string[]
---@return integer? start
---@return integer length
local function counting_run(fields)
  local start, length = nil, 0
  for _, field in ipairs(fields) do
    if numerals.is_number(field) then
      local value = field:find("^%d+$") and math.tointeger(tonumber(field))
      start = start or value
      if not value or value ~= start + length then
        return nil, 0
      end
      length = length + 1
    end
  end
  return start, length
end

--- Columns are numbered from 0 by pandas, from 1 by hand, or by years. A small table of data may well begin 1, 2, 3.
---@param first string[]
---@param second string[]
---@return boolean
local function numbers_the_columns(first, second)
  local start, length = counting_run(first)
  if length < 2 then
    return false
  end
  local fractions = count(second, function(field)
    return field:find("[.,]") and numerals.is_number(field)
  end)
  local stands_out = not counting_run(second) and (length >= 5 or start >= 1900 and start <= 2100)
  return start == 0 or fractions >= length or stands_out
end

--- Column names such as 0, 1, 2 or 2023, 2024 look like data, and a row of data with units looks like names.
---@param found lk.CsvLayout
local function check_header_is_clear(found)
  local rows, header = text.rows(found.source, found.delimiter, found.first_row - 1), found.headers[#found.headers]
  local first, second = select(2, rows()), select(2, rows())
  local doubtful = header ~= nil or second ~= nil and numbers_the_columns(first, second)
  for column = found.first, header and found.last or 0 do
    doubtful = doubtful and (header.fields[column] or ""):find("^[+-]?%.?%d") ~= nil
  end
  if doubtful then
    local row = header and header.row or found.first_row
    layout.refuse(found, row, "it could be a header or data; give header = %d or header = false", row)
  end
end

---@param found lk.CsvLayout
---@param skipped integer
---@param last_above? integer the row of the last title or header
local function find_body(found, skipped, last_above)
  local header = found.headers[#found.headers]
  found.body_row = header and header.row == last_above and last_above + 1 or last_above and found.first_row or
    skipped + 1
  found.has_spacers = false
  for row, fields in text.rows(found.source, found.delimiter, skipped, true) do
    if row >= found.body_row then
      return
    end
    found.has_spacers = found.has_spacers or text.extent(fields) == 0 and (#fields > 1 or found.last == 1)
  end
end

---@param path string
---@param source string
---@param options table
---@return lk.CsvLayout
function layout.find(path, source, options)
  local header, declared = options.header, source:match("^sep=([^\n%w%%^%]])\n") -- Excel's way to say it
  local skipped = math.max(options.skip_rows or 0, type(header) == "number" and header - 1 or 0, declared and 1 or 0)
  local found = { path = path, source = source, headers = {} }
  found.delimiter = options.delimiter or declared or find_delimiter(source, skipped)
  local is_guessed_comma = found.delimiter == "," and not (options.delimiter or declared)
  if is_guessed_comma and options.decimal == "," and not source:find('"', 1, true) then
    found.delimiter = ";"
  end
  local above, fields = find_data(found, skipped, header)
  take_back_missing_rows(found, above, fields, header and true or false)
  find_columns(found, above, fields, header and true or false)
  find_body(found, skipped, above[1] and above[#above].row)
  if is_guessed_comma and not options.decimal then
    check_comma_separates(found)
  end
  if header == nil then
    check_header_is_clear(found)
  end
  return found
end

--- Returns the header's fields, or nil if there is none.
---@param found lk.CsvLayout
---@return string[]?
function layout.names(found)
  local first, second = found.headers[1], found.headers[2]
  if second then
    layout.refuse(found, first.row, "the header could be this row or row %d; give header = N", second.row)
  end
  return first and first.fields
end

return layout
