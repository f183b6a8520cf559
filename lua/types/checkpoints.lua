---@meta
-- Declares the bindings in lua/bind/tensor/checkpoints.c.

---@class lk.CheckpointFile
---@field read fun(self: lk.CheckpointFile, entry: integer, offset: integer, piece: lk.Tensor)
---@field close fun(self: lk.CheckpointFile)

---@alias lk.PieceSource fun(name: string, number: integer): lk.Tensor

---@class lk.Core
---@field write_checkpoint fun(path: string, outline: table<string, lk.Tensor>, metadata: table, get: lk.PieceSource)
---@field open_checkpoint fun(path: string): lk.CheckpointFile, table, { name: string, tensor: lk.Tensor }[]
---@field is_writable fun(x: lk.Tensor): boolean
