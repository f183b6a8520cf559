-- GPT-2's byte-pair encoding. With no merges, each byte is a token.
local json = require("lockstep.json")
local lk = require("lockstep")

local SEPARATOR = "<|endoftext|>"

-- GPT-2's pattern for a word. PCRE2's own \s has one more character than Unicode's white space.
local WORD = ([['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^SPACE\p{L}\p{N}]+|[SPACE]+(?![^SPACE])|[SPACE]+]])
  :gsub("SPACE", [[\t-\r\x{85}\p{Z}]])

-- The vocabulary spells each byte as a visible character.
local SPELLINGS, BYTES, invisible = {}, {}, 0
for byte = 0, 255 do
  local code = byte
  if byte <= 32 or byte >= 127 and byte <= 160 or byte == 173 then
    code, invisible = 256 + invisible, invisible + 1
  end
  SPELLINGS[byte], BYTES[utf8.char(code)] = utf8.char(code), string.char(byte)
end

---@class Tokenizer
---@field ids table<string, integer> by spelling
---@field merges string[] pairs of spellings, in the order in which they are joined
---@field separator? integer the id that stands between documents
---@field package ranks table<string, integer>
---@field package spellings table<integer, string>
local Tokenizer = {}
Tokenizer.__index = Tokenizer

---@param ids table<string, integer>
---@param merges string[]
---@return Tokenizer
local function new(ids, merges)
  local ranks, spellings = {}, {}
  for rank, pair in ipairs(merges) do
    ranks[pair] = rank
  end
  for spelling, id in next, ids do
    spellings[id] = spelling
  end
  return setmetatable({ ids = ids, merges = merges, separator = ids[SEPARATOR], ranks = ranks, spellings = spellings },
    Tokenizer)
end

---@return Tokenizer
function Tokenizer.of_bytes()
  local ids = {}
  for byte = 0, 255 do
    ids[SPELLINGS[byte]] = byte
  end
  return new(ids, {})
end

---@param folder string holds vocab.json and merges.txt
---@return Tokenizer
function Tokenizer.read(folder)
  local ids, merges = json.read(folder .. "/vocab.json"), {}
  for byte = 0, 255 do
    if type(ids) ~= "table" or math.type(ids[SPELLINGS[byte]]) ~= "integer" then
      error(("%s/vocab.json has no id for the byte %d"):format(folder, byte), 0)
    end
  end
  for line in io.lines(folder .. "/merges.txt") do
    local left, right = line:match("^([^ ]+) ([^ \r]+)\r?$")
    if left and ids[left .. right] then
      merges[#merges + 1] = left .. " " .. right
    elseif not (line:find("^#version") or line:find("^\r?$")) then
      error(("%s/merges.txt: %q does not join two tokens into one that is in vocab.json"):format(folder, line), 0)
    end
  end
  return new(ids, merges)
end

--- Joins neighbours, wherever the pair that was learned earliest occurs, until no pair is known.
---@param word string
---@return integer[]
function Tokenizer:encode_word(word)
  local parts = {}
  for i = 1, #word do
    parts[i] = SPELLINGS[word:byte(i)]
  end
  while true do
    local best = math.huge
    for i = 1, #parts - 1 do
      best = math.min(best, self.ranks[parts[i] .. " " .. parts[i + 1]] or best)
    end
    if best == math.huge then
      break
    end
    local left, right = self.merges[best]:match("([^ ]+) ([^ ]+)")
    local joined = {}
    for _, part in ipairs(parts) do
      if part == right and joined[#joined] == left then
        joined[#joined] = left .. right
      else
        joined[#joined + 1] = part
      end
    end
    parts = joined
  end
  for i, part in ipairs(parts) do
    parts[i] = self.ids[part]
  end
  return parts
end

--- An iterator over the words of a text, which no merge crosses.
---@param text string
---@return fun(): string?
function Tokenizer:words(text)
  if #self.merges == 0 then
    return text:gmatch(".")
  end
  local found, pcre = pcall(require, "rex_pcre2")
  if not found then
    error("GPT-2's tokenizer needs PCRE2 for Lua 5.4; install the package lua-rex-pcre2", 0)
  end
  local flags = pcre.flags()
  return pcre.gmatch(text, WORD, flags.UTF, flags.NO_UTF_CHECK) -- or each match would check all the rest again
end

---@param text string
---@return lk.Tensor ids int32
function Tokenizer:encode(text)
  local _, invalid = utf8.len(text)
  if invalid and #self.merges > 0 then
    error(("GPT-2's tokenizer needs UTF-8, which byte %d of the text is not"):format(invalid), 0)
  end
  local pieces, ids, known = {}, {}, {}
  local function set_aside() -- a table takes four times the memory of a tensor
    pieces[#pieces + 1], ids = lk.tensor(ids, { dtype = "int32" }), {}
  end
  local first = 1
  while first <= #text do
    local boundary = self.separator and text:find(SEPARATOR, first, true)
    for word in self:words(text:sub(first, boundary and boundary - 1 or #text)) do
      known[word] = known[word] or self:encode_word(word)
      table.move(known[word], 1, #known[word], #ids + 1, ids)
      if #ids > 65536 then
        set_aside()
      end
    end
    ids[#ids + 1] = boundary and self.separator or nil
    first = boundary and boundary + #SEPARATOR or #text + 1
  end
  set_aside()
  return lk.cat(pieces)
end

--- A model's vocabulary may be padded past the tokenizer's; those ids give nothing.
---@param ids integer[]
---@return string
function Tokenizer:decode(ids)
  local parts = {}
  for i, id in ipairs(ids) do
    parts[i] = (self.spellings[id] or ""):gsub(utf8.charpattern, BYTES)
  end
  return table.concat(parts)
end

return Tokenizer
