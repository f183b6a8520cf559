--- This set holds the tensors that any batch normalisation has updated as running statistics. DDP lets the first rank's
--- values overwrite the others', which it does for no other buffer that the ranks update from their own rows.
---@type table<lk.Tensor, true>
return setmetatable({}, { __mode = "k" })
