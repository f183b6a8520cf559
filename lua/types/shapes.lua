---@meta
-- Declares the metatable of shapes, which lua/bind/tensor/tensors.c makes.

---@class lk.Core
---@field shape_metatable table
