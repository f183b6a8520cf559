---@meta
-- What lua/bind/files.c, and the parts that it opens, add to the C module.

---@class lk.Core
---@field save_safetensors fun(path: string, tensors: table, metadata: table<string, string>, checksummed?: boolean)
---@field load_safetensors fun(path: string, device?: string, checksummed?: boolean): table, table<string, string>
---@field digest fun(tensor: lk.Tensor): string
---@field replace_file fun(path: string, contents: string): true?, string?
---@field is_absent fun(path: string): boolean
---@field decode_json fun(text: string): any, string?
---@field json_null lightuserdata
---@field catch_sigterm fun(grace: number): boolean
---@field sigterm_received fun(): boolean
---@field release_sigterm fun(handled: boolean)
---@field list_folder fun(path: string): string[]
---@field capture fun(command: string[], seconds: number): lk.Capture
---@field send_errors_to_output fun()

---@alias lk.Capture { status: integer, timed_out: boolean, output: string, errors: string }
