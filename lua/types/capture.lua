---@meta
-- What lua/bind/recordings.c adds to the C module.

---@class lk.Recording
---@field fit fun(self: lk.Recording): integer
---@field replay fun(self: lk.Recording)
---@field free fun(self: lk.Recording)

---@class lk.Party
---@field count_groups fun(self: lk.Party): integer
---@field agree fun(self: lk.Party, bytes: string): string
---@field rehearse fun(self: lk.Party, fn: fun()): string?, string?
---@field record fun(self: lk.Party, device: string, fn: fun()): lk.Recording?, string?

---@class lk.Core
---@field party fun(): lk.Party
---@field on_replay fun(action: fun())
---@field interrupt_for_check fun()
---@field recording_make_way fun()
---@field recording_has_used fun(tensor: lk.Tensor): boolean
---@field capture_context fun(): integer?
