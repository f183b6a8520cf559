--- The tensors that batch normalisation has updated as running statistics, in whatever layer. DDP lets the first
--- rank's overwrite the others', which it does for no other buffer that the ranks update from their own rows.
---@type table<lk.Tensor, true>
return setmetatable({}, { __mode = "k" })
