--- Compares the ranks' Loaders in a loop that communicates by itself, as when it averages gradients by hand. No
--- reduction is there to carry the comparison, and a collective could hang a rank that is alone. So each rank posts a
--- notice (core/comm/notice.h) about the first such Loader, and reads the others' as it draws its next batches. The
--- loop's own collectives put the ranks in step, so on one host they all find a difference at the third batch.
local agreement = require("lockstep.data.agreement")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

--- A rank that has posted nothing by then has no such Loader.
local MOST_LOOKS = 64

--- For each Loader, how much the script had sent at its last batch.
---@type table<lk.LoaderIdentity, integer>
local sent = setmetatable({}, { __mode = "k" })

---@type { loader: lk.LoaderIdentity, key: string, looks: integer }?
local posted = nil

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

--- Called before each shared batch is yielded.
---@param loader lk.LoaderIdentity
---@param description string
return function(loader, description)
  if loader.is_compared then
    return
  elseif not posted then
    local before = sent[loader]
    sent[loader] = core.shared_elements()
    if before and before ~= sent[loader] then
      posted = { loader = loader, key = hash_of(loader.where .. loader.members), looks = 0 }
      core.post_notice(posted.key .. condense(description))
    end
  elseif posted.looks < MOST_LOOKS then
    posted.looks = compare_notices(posted.loader, posted.key) and MOST_LOOKS or posted.looks + 1
  end
end
