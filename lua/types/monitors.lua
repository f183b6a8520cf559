---@meta
-- What lua/bind/monitors.c adds to the C module. Slots count from 0.

---@class lk.Findings
---@field refused integer? the slot whose gradient stopped a step
---@field slots table<integer, { is_fault: boolean, now_differs: boolean, digest: integer }> those that differ
---@field [integer] { total: integer, streak: integer } by member

---@class lk.FinalSlot
---@field slot integer
---@field key integer
---@field whole integer
---@field left integer?
---@field is_excused boolean
---@field was_ever_stepped boolean
---@field was_written boolean
---@field is_doubtful boolean

---@class lk.NativeMonitor
---@field adopt fun(self: lk.NativeMonitor, parameter: lk.Tensor, slot: integer, key: string)
---@field exempt fun(self: lk.NativeMonitor, parameter: lk.Tensor)
---@field give_fact fun(self: lk.NativeMonitor, slot: integer, key: string, value: string)
---@field give_buffer fun(self: lk.NativeMonitor, buffer: lk.Tensor, slot: integer, key: string, insists: boolean)
---@field note_reported fun(self: lk.NativeMonitor)
---@field is_excused fun(self: lk.NativeMonitor, slot: integer): boolean
---@field was_written fun(self: lk.NativeMonitor, slot: integer): boolean
---@field findings fun(self: lk.NativeMonitor): lk.Findings
---@field conclude fun(self: lk.NativeMonitor): lk.FinalSlot[], boolean

---@class lk.Stepper
---@field set fun(self: lk.Stepper, group: integer, hint: integer, text: string?)
---@field survey fun(self: lk.Stepper): integer, integer
---@field accept_hand_averaged fun(self: lk.Stepper)
---@field begin_step fun(self: lk.Stepper)
---@field end_step fun(self: lk.Stepper)

---@class lk.Core
---@field monitor fun(parameters: lk.Tensor[], group: lk.Group, device: string, ...: any): lk.NativeMonitor, integer
---@field monitor_limits { facts: integer, loose: integer, hints: integer, farewell_bytes: integer }
---@field stepper fun(parameters: lk.Tensor[], groups: integer[], count: integer, hints_only: boolean?): lk.Stepper
---@field tensor_digest fun(x: lk.Tensor, name: string): integer
---@field is_unmonitored fun(parameter: lk.Tensor): boolean
---@field accept_hand_averaged fun(parameters: lk.Tensor[], name: string)
---@field verify_series fun(group: lk.Group)
---@field shared_elements fun(): integer
---@field leave_farewell fun(bytes: string)
---@field farewell_of fun(rank: integer): string?
