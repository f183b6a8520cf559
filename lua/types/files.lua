---@meta
-- What lua/bind/files.c adds to the C module.

---@class lk.Core
---@field save_safetensors fun(path: string, tensors: table<string, lk.Tensor>, metadata: table<string, string>)
---@field load_safetensors fun(path: string, device?: string): table<string, lk.Tensor>, table<string, string>
---@field list_folder fun(path: string): string[]
---@field capture fun(command: string[], seconds: number): lk.Capture
---@field send_errors_to_output fun()

---@alias lk.Capture { status: integer, timed_out: boolean, output: string, errors: string }
