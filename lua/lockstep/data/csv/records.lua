--- Finds the rows of a table that hold its data. A row such as ",," is how pandas writes values that are all missing,
--- and also how a spreadsheet writes an empty row, so it is kept, skipped or refused according to where it stands.
local layout = require("lockstep.data.csv.layout")
local text = require("lockstep.data.csv.text")

--- Returns whether a run of empty rows is data.
---@param found lk.CsvLayout
---@param options table
---@param run integer[] their lines
---@param is_at_edge boolean no header or data is above it, or no data is below it
---@return boolean
local function keeps(found, options, run, is_at_edge)
  if options.empty_rows then
    return options.empty_rows == "keep"
  elseif options.missing and not is_at_edge and not found.has_spacers then
    return true
  elseif not options.missing and (found.has_spacers or is_at_edge and (#run > 1 or found.first > 1)) then
    return false
  end
  layout.refuse(found, run[1], 'it is empty: give empty_rows = "skip" if it is only a gap, or empty_rows = "keep"%s if '
    .. "its values are missing", options.missing and "" or " and missing = 0 / 0")
  return false
end

--- Calls `visit` with each row's line and fields.
---@param found lk.CsvLayout
---@param options table
---@param visit fun(row: integer, fields: string[])
return function(found, options, visit)
  local run, blanks, no_values, is_at_edge = {}, 0, {}, not found.headers[1]
  for column = 1, found.last do
    no_values[column] = ""
  end
  local function end_run()
    for _, row in ipairs(run[1] and keeps(found, options, run, is_at_edge) and run or {}) do
      visit(row, no_values)
    end
    run, blanks = {}, 0
  end
  for row, fields in text.rows(found.source, found.delimiter, found.body_row - 1, true) do
    if (fields[1] or "") ~= "" or text.extent(fields) > 0 then
      if run[1] then
        end_run()
      end
      is_at_edge = false
      visit(row, fields)
    elseif #fields >= found.last then
      run[#run + 1], blanks = row, 0
    elseif found.last == 1 and not is_at_edge then -- in one column, a blank line is all that a missing value leaves
      run[#run + 1], blanks = row, blanks + 1
    end
  end
  run, is_at_edge = table.move(run, 1, #run - blanks, 1, {}), true -- any file may end in blank lines
  end_run()
end
