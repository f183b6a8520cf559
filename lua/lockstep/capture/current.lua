--- How the library tells lk.capture of what it does in Lua, which a replay would otherwise leave out.
local current = {}

--- This is set while a call is being captured.
---@type lk.ReplayHooks?
current.replay_hooks = nil

--- This is set while a call is being captured, and during its warm-up.
---@type lk.Watcher?
current.watcher = nil

--- Rises whenever a leaf tensor gains or loses a hook.
current.hook_changes = 0

return current
