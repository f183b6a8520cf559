---@meta

---@class lk.Core
---@field open_file_store fun(path: string): userdata
---@field open_tcp_store fun(host: string, port: integer, serves: boolean, timeout: number): userdata, integer
---@field ask_store fun(store: userdata, verb: string, key?: string, value?: string, expected?: string): string?
---@field await_store fun(store: userdata, name: string, key: string, deadline: number): string?
---@field meet fun(store?: userdata, rank?: integer, size?: integer)
---@field local_rank fun(): integer
---@field spans_hosts fun(): boolean
