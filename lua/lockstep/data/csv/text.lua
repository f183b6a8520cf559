--- Splits a CSV file's text into rows of fields.
local text = {}

--- This delimiter stands for any run of spaces.
text.SPACES = " "

--- Returns the text with "\n" for line ends, and with plain spaces and minus signs for typographic ones.
---@param decoded string
---@return string
function text.normalise(decoded)
  for _, change in ipairs({
    { "\u{FEFF}", "" }, { "\r\r\n", "\n" }, { "\r\n", "\n" }, { "\r", "\n" },
    { "\u{A0}", " " }, { "\u{202F}", " " }, { "\u{2212}", "-" },
  }) do
    decoded = decoded:find(change[1], 1, true) and decoded:gsub(change[1], change[2]) or decoded
  end
  return decoded
end

---@param field string
---@return string
local function trimmed(field)
  return field:match("^.*[^ \t]", field:find("[^ \t]") or #field + 1) or ""
end

--- Returns a quoted field, which may hold delimiters and line ends, and where it ends. Returns nil for a stray quote.
---@param source string
---@param at integer
---@param delimiter string
---@return string? field
---@return integer? after
local function quoted_field(source, at, delimiter)
  local first = source:match('^ *"()', at)
  local closing = first and source:find('"', first, true)
  while closing and source:sub(closing + 1, closing + 1) == '"' do
    closing = source:find('"', closing + 2, true)
  end
  local after = closing and source:match(delimiter == text.SPACES and "^()" or "^ *()", closing + 1)
  if after and (after > #source or source:find("^[\n" .. delimiter .. "]", after)) then
    return source:sub(first, closing - 1):gsub('""', '"'), after
  end
end

---@param source string
---@param at integer where a row begins
---@param delimiter string
---@return string[] fields
---@return integer ending the place of the row's line end
local function split_quoted(source, at, delimiter)
  local fields, plain = {}, "^([^\n" .. delimiter .. "]*)()"
  repeat
    at = delimiter == text.SPACES and source:match("^ *()", at) or at
    local field, after = quoted_field(source, at, delimiter)
    if not field then
      field, after = source:match(plain, at)
    end
    fields[#fields + 1], at = trimmed(field), after + 1
  until source:sub(after, after) ~= delimiter
  return fields, at - 1
end

---@param line string with no quotes
---@param delimiter string
---@return string[]
local function split_plain(line, delimiter)
  local fields, padded = {}, delimiter ~= text.SPACES and line:find(" ", 1, true) or line:find("\t", 1, true)
  for field in line:gmatch("[^" .. delimiter .. (delimiter == text.SPACES and "]+" or "]*")) do
    fields[#fields + 1] = padded and trimmed(field) or field
  end
  return fields
end

--- Returns the places of the first and last fields that are not empty, and how many are not. With none, all three are
--- 0.
---@param fields string[]
---@return integer first
---@return integer last
---@return integer count
function text.extent(fields)
  local first, last, count = 0, 0, 0
  for place, field in ipairs(fields) do
    if field ~= "" then
      first, last, count = count == 0 and place or first, place, count + 1
    end
  end
  return first, last, count
end

--- Iterates over the rows after line `skipped`, giving each one's line and its fields, which are trimmed. It passes
--- over comments, and by default over rows with nothing in any field. A blank line has no fields.
---@param source string
---@param delimiter string
---@param skipped integer
---@param with_empty? boolean
---@return fun(): integer?, string[]?
function text.rows(source, delimiter, skipped, with_empty)
  local at, next_row = 1, 1
  return function()
    while at <= #source do
      local row, ending, fields = next_row, source:find("\n", at, true) or #source + 1, {}
      local line = source:sub(at, ending - 1)
      local is_comment = line == "#" or line:find("^# ")
      if not is_comment and line:find('"', 1, true) then
        fields, ending = split_quoted(source, at, delimiter)
        next_row = next_row + select(2, source:sub(at, ending - 1):gsub("\n", ""))
      elseif not is_comment and row > skipped and line ~= "" then
        fields = split_plain(line, delimiter)
      end
      at, next_row = ending + 1, next_row + 1
      if row > skipped and (with_empty and not is_comment or (fields[1] or "") ~= "" or text.extent(fields) > 0) then
        return row, fields
      end
    end
  end
end

return text
