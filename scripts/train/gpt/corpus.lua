-- A file's tokens, as sequences to learn from.
local lk = require("lockstep")

-- Sequences overlap, but past this many they start further apart, to keep the shuffle small.
local ENOUGH_SEQUENCES = 1 << 20

---@class Corpus
---@field length integer
---@field package path string
---@field package context integer
---@field package windows fun(starts: lk.Tensor): lk.Tensor
local Corpus = {}
Corpus.__index = Corpus

---@param path string
---@param tokenizer? Tokenizer without one, the file holds uint16 ids, and is read as it is needed
---@param context integer
---@return Corpus
function Corpus.read(path, tokenizer, context)
  local corpus = setmetatable({ path = path, context = context }, Corpus)
  if tokenizer then
    local file <close>, failure = io.open(path, "rb")
    local text, reason = (file or error("cannot open " .. failure, 0)):read("a")
    local ids = tokenizer:encode(text or error(("cannot read %s: %s"):format(path, reason), 0))
    corpus.length = #ids
    function corpus.windows(starts)
      return ids[starts:unsqueeze(2) + lk.arange(0, context + 1)]
    end
  else
    local ids = lk.data.TokenFile(path, { dtype = "uint16" })
    corpus.length = #ids
    function corpus.windows(starts)
      return ids:windows(starts, context + 1)
    end
  end
  return corpus
end

--- Shuffled batches of the positions at which sequences start.
---@param batch integer over all ranks
---@param seed integer
---@return lk.Loader
function Corpus:loader(batch, seed)
  local count = self.length - self.context
  if count < batch then
    error(("%s has %d tokens, but --context %d and --batch %d need at least %d"):format(self.path, self.length,
      self.context, batch, self.context + batch), 0)
  end
  local starts = lk.arange(0, count, math.max(1, math.min(self.context, count // ENOUGH_SEQUENCES)))
  return lk.data.Loader(starts,
    { global_batch_size = batch, shuffle = true, seed = seed, drop_last = true, warn_uneven = false })
end

---@param starts lk.Tensor
---@param device string
---@return lk.Tensor inputs
---@return lk.Tensor targets the token that follows each
function Corpus:batch(starts, device)
  local windows = self.windows(starts):to("int64", device)
  return windows:narrow(2, 1, self.context), windows:narrow(2, 2, self.context)
end

return Corpus
