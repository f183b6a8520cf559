--- Decodes and checks a request. Some fields are used long after they arrive, inside the script, so a damaged request
--- must be refused at once.
local check = require("lockstep.check")
local serialise = require("lockstep.dist.serialise")

local FIELDS = {
  verb = check.string,
  id = check.integer,
  generation = check.count,
  step = check.count,
  call = check.count,
  seconds = check.range("a number of seconds", 0, math.huge),
  by = check.range("a number of frames", -1e9, 1e9, true),
  reason = check.string,
  report = check.string,
}

--- Returns the request, or nil if it is damaged.
---@param bytes string
---@return table?
return function(bytes)
  local decoded, request = pcall(serialise.decode, bytes)
  if not decoded or type(request) ~= "table" then
    return nil
  end
  for name, kind in next, FIELDS do
    if request[name] ~= nil and not kind.accepts(request[name]) then
      return nil
    end
  end
  return request
end
