---@meta
-- What lua/bind/tensor/capture.c and watcher.c add to the C module.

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
---@field start_watching fun(watcher: table, ...: table|function) lockstep.capture.watcher gives the arguments
---@field watch_closely fun(steps: boolean, library: boolean)
---@field stop_watching fun(): string? the first error of a callback
---@field is_own_function fun(fn: function): boolean whether it is one of the binding's C functions
---@field same_value fun(a: any, b: any): boolean
---@field count_same_fields fun(holder: table, copy: table, ignored: table): integer?
