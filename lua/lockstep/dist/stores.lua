--- Stores: strings by key, shared between processes. Ranks can meet in one.
local check = require("lockstep.check")
local core = require("lockstep.core")
local errors = require("lockstep.errors")

local DEFAULT_TIMEOUT = 300

---@class lk.Store
---@field timeout number the seconds for which get and wait do wait
---@field world_size? integer the default for dist.init
---@field path? string
---@field host? string
---@field port? integer
---@field handle userdata
local Store = {}
local STORE = { __index = Store, __name = "lockstep.Store" }

local stores = {}

stores.kind = check.kind("a store, from dist.FileStore or dist.TCPStore", function(value)
  return getmetatable(value) == STORE
end)

local NAME = check.kind("a string that is not empty and has no NUL", function(value)
  return type(value) == "string" and value:find("^[^\0]+$") ~= nil
end)
local PORT = check.range("an integer from 0 to 65535", 0, 65535, true)

---@param name string
---@param store lk.Store
---@return userdata
local function handle_of(name, store)
  return check.argument(name, "self (call it with a colon)", store, stores.kind).handle
end

---@param verb string
---@param store lk.Store
---@param key string
---@param ... string
---@return string?
local function ask(verb, store, key, ...)
  return (core.ask_store(handle_of(verb, store), verb, check.argument(verb, "the key", key, check.string), ...))
end

---@param verb string
---@param store lk.Store
---@param key string
---@param ... string
---@return integer
local function ask_number(verb, store, key, ...)
  local number = math.tointeger(tonumber(ask(verb, store, key, ...) or ""))
  if not number then
    errors.raise(verb, "the store's answer is damaged")
  end
  return number --[[@as integer]]
end

---@param name string
---@param store lk.Store
---@param keys string[]
---@param timeout? number
---@return string? value of the last key
local function await(name, store, keys, timeout)
  local handle, value = handle_of(name, store), nil
  timeout = check.argument(name, "the timeout", timeout or store.timeout, check.positive)
  local deadline = core.time() + timeout
  for _, key in ipairs(check.argument(name, "the keys", keys, check.list)) do
    value = core.await_store(handle, name, check.argument(name, "a key", key, check.string), deadline)
    if not value then
      errors.raise(name, "timeout: nobody set the key '%s' within %g s", key, timeout)
    end
  end
  return value
end

--- Sets a key to a string.
---@param key string
---@param value string
function Store:set(key, value)
  ask("set", self, key, check.argument("set", "the value", value, check.string))
end

--- Waits until somebody has set the key.
---@param key string
---@return string
function Store:get(key)
  return await("get", self, { check.argument("get", "the key", key, check.string) }) --[[@as string]]
end

--- Adds to a counter, which starts at 0, and returns its new value.
---@param key string
---@param amount integer
---@return integer
function Store:add(key, amount)
  local digits = ("%d"):format(check.argument("add", "the amount", amount, check.integer))
  return ask_number("add", self, key, digits)
end

--- Sets a key that holds `expected`, or is absent while that is "". Returns what it then holds, or else `expected`.
---@param key string
---@param expected string
---@param desired string
---@return string
function Store:compare_set(key, expected, desired)
  check.argument("compare_set", "the expected value", expected, check.string)
  check.argument("compare_set", "the desired value", desired, check.string)
  return ask("compare_set", self, key, desired, expected) or expected
end

--- Waits until all the keys are set.
---@param keys string[]
---@param timeout? number
function Store:wait(keys, timeout)
  await("wait", self, keys, timeout)
end

--- Whether all the keys are set. It does not wait.
---@param keys string[]
---@return boolean
function Store:check(keys)
  local handle, all = handle_of("check", self), true
  for _, key in ipairs(check.argument("check", "the keys", keys, check.list)) do
    all = core.await_store(handle, "check", check.argument("check", "a key", key, check.string), 0) ~= nil and all
  end
  return all
end

--- Removes a key, and returns whether it was there.
---@param key string
---@return boolean
function Store:delete_key(key)
  return ask("delete_key", self, key) ~= nil
end

--- The number of keys.
---@return integer
function Store:num_keys()
  return ask_number("num_keys", self, "")
end

--- Sets how long get and wait do wait.
---@param seconds number
function Store:set_timeout(seconds)
  handle_of("set_timeout", self)
  self.timeout = check.argument("set_timeout", "the timeout", seconds, check.positive)
end

errors.export(Store)

--- Options come in a table, or one by one in PyTorch's order. Its -1 for a world size means none.
---@param name string
---@param order string[]
---@return table<string, any>
local function options_of(name, order, ...)
  local kinds = { world_size = check.positive_integer, is_master = check.boolean, timeout = check.positive }
  local values, given, known = table.pack(...), {}, {}
  if type(values[values.n]) == "table" then
    for key, value in next, values[values.n] do
      given[key] = value
    end
    values.n = values.n - 1
  end
  if values.n > #order then
    errors.raise(name, "got an argument too many, %s", errors.describe(values[#order + 1]))
  end
  for index, key in ipairs(order) do
    known[key] = kinds[key]
    if index <= values.n and values[index] ~= nil then
      given[key] = values[index]
    end
  end
  given.world_size = given.world_size ~= -1 and given.world_size or nil
  return check.options(name, given, known)
end

--- A store in a file, which is made if need be. Across hosts, its file system must support locks.
---@usage dist.FileStore(path, { world_size, timeout = 300 })
---@param path string
---@param ... integer|{ world_size?: integer, timeout?: number }
---@return lk.Store
function stores.FileStore(path, ...)
  local options = options_of("FileStore", { "world_size", "timeout" }, ...)
  local handle = core.open_file_store(check.argument("FileStore", "the path", path, NAME))
  return setmetatable(
    { handle = handle, path = path, world_size = options.world_size, timeout = options.timeout or DEFAULT_TIMEOUT },
    STORE)
end

--- A store that one process, the master, holds for the others. Given port 0, it chooses a free `port`.
---@usage dist.TCPStore(host, port, { world_size, is_master, timeout = 300 })
---@param host string the master's
---@param port integer
---@param ... integer|boolean|{ world_size?: integer, is_master?: boolean, timeout?: number }
---@return lk.Store
function stores.TCPStore(host, port, ...)
  local options = options_of("TCPStore", { "world_size", "is_master", "timeout" }, ...)
  local store = { host = host, world_size = options.world_size, timeout = options.timeout or DEFAULT_TIMEOUT }
  store.handle, store.port = core.open_tcp_store(check.argument("TCPStore", "the host", host, NAME),
    check.argument("TCPStore", "the port", port, PORT), options.is_master or false, store.timeout)
  return setmetatable(store, STORE)
end

return stores
