---@meta
-- What lua/bind/tensor/capture.c adds to the C module.

---@class lk.Graph
---@field fit fun(self: lk.Graph): integer
---@field replay fun(self: lk.Graph)
---@field free fun(self: lk.Graph)

---@class lk.Party
---@field count_groups fun(self: lk.Party): integer
---@field agree fun(self: lk.Party, bytes: string): string
---@field warm_up fun(self: lk.Party, fn: fun()): string?, string?
---@field capture fun(self: lk.Party, device: string, fn: fun()): lk.Graph?, string?

---@class lk.Core
---@field party fun(): lk.Party
---@field on_replay fun(action: fun())
---@field interrupt_for_check fun()
---@field capture_make_way fun()
---@field capture_has_used fun(tensor: lk.Tensor): boolean
---@field capture_context fun(): integer?
