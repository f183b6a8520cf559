---@meta
-- What lua/bind/datasets.c adds to the C module for comparing the ranks' data.

---@class lk.Core
---@field is_equal_on_all fun(group: lk.Group, value: integer): boolean
---@field post_notice fun(line: string)
---@field notice_of fun(rank: integer): string?
