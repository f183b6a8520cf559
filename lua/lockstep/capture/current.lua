--- How the library tells lk.capture of what it does in Lua, which a replay would otherwise leave out.
local current = {}

--- Set while a call is being recorded.
---@type lk.Recorder?
current.recorder = nil

--- Rises whenever a leaf tensor gains or loses a hook.
current.hook_changes = 0

return current
