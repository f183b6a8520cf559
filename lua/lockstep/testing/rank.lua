--- Every rank of a lockstep.testing job runs this script.
local core = require("lockstep.core")
local dist = require("lockstep").dist
local parcel = require("lockstep.testing.parcel")

local lua_path, c_path, assertions, task_path = ...
local result_path = select(5 + core.job_rank(), ...)

core.send_errors_to_output() -- This leaves only the failure report on the launcher's standard error.
package.path, package.cpath = package.path .. ";" .. lua_path, package.cpath .. ";" .. c_path
if assertions ~= "" then
  rawset(_G, "assert", require(assertions))
end

local task_file <close> = assert(io.open(task_path, "rb"))
local task = parcel.unpack(task_file:read("a"))

local result
if type(task.body) == "function" then
  result = task.body(dist.rank(), dist.world_size(), dist.device(), table.unpack(task.args))
else
  for index, argument in ipairs(task.args) do
    task.args[index] = tostring(argument)
  end
  require("lockstep.introduce")(task.body, task.args)
  local chunk, problem = loadfile(task.body, "t")
  result = (chunk or error(problem, 0))(table.unpack(task.args))
end

local bytes, problem = parcel.pack(result, "result")
assert(core.replace_file(result_path, bytes or error(problem, 0)))
