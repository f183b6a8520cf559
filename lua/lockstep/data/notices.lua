--- What the ranks' Loaders tell each other where no reduction can carry it. A collective could hang a rank that uses a
--- Loader alone, so each rank instead posts one notice (core/world/notice.h), about the first of these that it meets:
---
--- - A loop that communicates by itself, as when it averages gradients by hand. Its collectives put the ranks in step,
---   so on one host they all find a difference at the third batch.
--- - A Loader that has no batch. If the other ranks' have some, their collectives fail, and the notice says why.
local agreement = require("lockstep.data.agreement")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

local notices = {}

local EMPTY = "empty: "

--- A rank that has posted nothing by then has no such Loader.
local MOST_LOOKS = 64

--- For each Loader, this holds how much the script had sent at its last batch.
---@type table<lk.LoaderIdentity, integer>
local sent = setmetatable({}, { __mode = "k" })

---@type { loader: lk.LoaderIdentity, key: string, looks: integer }?
local posted = nil

local has_posted = false

---@param text string
---@return string
local function hash_of(text)
  return ("%016x"):format(core.fingerprint(core.from_bytes(text, { #text }, "uint8")))
end

--- A notice is one short line, so one hash stands for the contents of all the tensors.
---@param description string
---@return string
local function condense(description)
  local contents = ""
  local rest = description:gsub("\ncontents: [^\n]*", function(line)
    contents = contents .. line
    return ""
  end)
  return ("%s\tcontents: data with the hash %s"):format(rest:gsub("\n", "\t"), hash_of(contents))
end

---@param loader lk.LoaderIdentity
---@param key string ranks that posted another have described some other Loader
---@return boolean is_complete
local function compare_notices(loader, key)
  local descriptions, distinct, count, is_complete = {}, {}, 0, true
  for _, rank in ipairs(loader.group:ranks()) do
    local notice = core.notice_of(rank)
    is_complete = is_complete and notice ~= nil
    if notice and notice:sub(1, #key) == key then
      descriptions[rank] = notice:sub(#key + 1):gsub("\t", "\n")
      count, distinct[notice] = count + (distinct[notice] and 0 or 1), true
    end
  end
  if count > 1 then
    assert(posted).looks = MOST_LOOKS
    errors.raise("epoch", "%s", agreement.explain(descriptions, { loader.where }))
  end
  return is_complete
end

--- A Loader calls this before it yields each shared batch.
---@param loader lk.LoaderIdentity
---@param description string
function notices.before_batch(loader, description)
  if loader.is_compared then
    return
  elseif not has_posted then
    local before = sent[loader]
    sent[loader] = core.shared_elements()
    if before and before ~= sent[loader] then
      posted = { loader = loader, key = hash_of(loader.where .. loader.members), looks = 0 }
      has_posted = true
      core.post_notice(posted.key .. condense(description))
    end
  elseif posted and posted.looks < MOST_LOOKS then
    posted.looks = compare_notices(posted.loader, posted.key) and MOST_LOOKS or posted.looks + 1
  end
end

--- A Loader that several ranks share calls this as an epoch of training begins.
---@param loader lk.LoaderIdentity
---@param rows integer of the data
---@param has_batches boolean
function notices.before_epoch(loader, rows, has_batches)
  if not has_batches and not has_posted then
    has_posted = true
    core.post_notice(("%s(made at %s) has no batch, since its data's length is %d rows"):format(EMPTY,
      loader.where:sub(-300):gsub("%c", "?"), rows))
  end
  errors.explain_ranks = function()
    local empty, full
    for _, rank in ipairs(loader.group:ranks()) do
      local said = (core.notice_of(rank) or ""):match("^" .. EMPTY .. "(.*)")
      empty, full = empty or said and ("On rank %d, a Loader %s"):format(rank, said), full or not said and rank
    end
    return full and empty and ("%s, which differs from rank %d's. %s"):format(empty, full, agreement.WHOLE_DATA) or nil
  end
end

return notices
