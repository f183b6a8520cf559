---@meta
-- Declares the bindings in lua/bind/dist/agreement.c.

---@class lk.Core
---@field is_equal_on_all fun(group: lk.Group, value: integer): boolean
---@field post_notice fun(line: string)
---@field notice_of fun(rank: integer): string?
