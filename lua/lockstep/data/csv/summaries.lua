--- Finds rows such as "Total", which look like data once the column of labels is left out. A label alone proves little,
--- since "average" may be a category and "Total" a company, so the row's place or its numbers must bear it out.
local summaries = {}

---@param words string
---@return table<string, true>
local function set_of(words)
  local set = {}
  for word in words:gmatch("[^,]+") do
    set[word] = true
  end
  return set
end

local TOTALS = set_of("total,totals,grand total,subtotal,sub total,totale,totaal,totalt,summe,gesamt,gesamtergebnis,"
  .. "insgesamt,somme,suma,summa,Итого,Всего,合计,总计,合計,総計")
local STATISTICS = set_of("sum,all,overall,mean,average,avg,median,std,stdev,mittelwert,durchschnitt,moyenne,promedio")

--- Allows for a sum of values that were rounded as they were saved.
local TOLERANCE = 1e-3

--- Returns "total" for such a word, "statistic" for one that is also a common category, and "mention" for "East total".
---@param field string
---@return "total"|"statistic"|"mention"|nil
local function kind_of(field)
  if #field > 60 or not field:find("[%a\128-\255]") then
    return nil
  end
  local label = field:lower():gsub("%b()", ""):gsub("[%p ]+", " "):match("^ ?(.-) ?$")
  return TOTALS[label] and "total" or STATISTICS[label] and "statistic"
    or label:find("%f[%a]total%f[%A]") and "mention" or nil
end

--- Returns whether any field reads like a summary's label.
---@param fields string[]
---@return boolean
function summaries.is_labelled(fields)
  for _, field in ipairs(fields) do
    if kind_of(field) then
      return true
    end
  end
  return false
end

--- Follows a table's rows in order.
---@class lk.SummaryFinder
---@field package labels integer[] the columns that were left out
---@field package rows integer so far
---@field package sums number[] of each column that is read, over those rows
---@field package seen table<string, true> the labels of those rows that read like a summary's
---@field package unlabelled integer how many of those rows had no label at all
---@field if_last? string the latest row's label, if that is a summary should no row follow it
local Finder = {}
Finder.__index = Finder

---@param self lk.SummaryFinder
---@param values number[]
---@return boolean
local function has_a_sum(self, values)
  for i, value in ipairs(self.rows > 1 and values or {}) do
    if value ~= 0 and math.abs(value - self.sums[i]) < TOLERANCE * math.abs(value) then
      return true
    end
  end
  return false
end

--- Returns the row's label if it is a summary wherever it stands.
---@param fields string[]
---@param values number[] of the columns that are read
---@return string?
function Finder:add(fields, values)
  local label, kind, is_unlabelled = nil, nil, true
  for _, column in ipairs(self.labels) do
    is_unlabelled = is_unlabelled and fields[column] == ""
    if not kind then
      label, kind = fields[column], kind_of(fields[column])
    end
  end
  local is_new = kind and not self.seen[label]
  if is_new and (kind == "total" and self.rows == 0 or has_a_sum(self, values)) then
    return label
  end
  self.if_last = (kind == "total" or kind == "statistic" and is_new) and label
    or is_unlabelled and self.unlabelled == 0 and has_a_sum(self, values) and "" or nil
  if label and is_new then
    self.seen[label] = true
  end
  self.rows, self.unlabelled = self.rows + 1, self.unlabelled + (is_unlabelled and 1 or 0)
  for i, value in ipairs(values) do
    self.sums[i] = (self.sums[i] or 0.0) + (value == value and value or 0)
  end
  return nil
end

--- Returns nil if every column is read, since a label is then refused as not being a number.
---@param found lk.CsvLayout
---@param columns integer[] that are read
---@return lk.SummaryFinder?
function summaries.finder(found, columns)
  local is_read, labels = {}, {}
  for _, column in ipairs(columns) do
    is_read[column] = true
  end
  for column = found.first, found.last do
    labels[#labels + 1] = not is_read[column] and column or nil
  end
  return labels[1] and setmetatable({ labels = labels, rows = 0, sums = {}, seen = {}, unlabelled = 0 }, Finder)
end

return summaries
