-- Sees to it that the files which a script writes replace nothing: neither earlier results, nor its inputs, nor
-- each other. Only rank 0 writes, so only rank 0 calls these.
local json = require("lockstep.json")

local outputs = {}

local NO_SUCH_FILE = 2

---@param format string
local function refuse(format, ...)
  error(format:format(...), 0)
end

--- The length of a file that can be written, which is 0 if it is absent, a device or a pipe.
---@param path string
---@return integer
local function length_of(path)
  if os.execute(("test -p '%s'"):format((path:gsub("'", "'\\''")))) then
    return 0 -- opening and closing it would end its reader
  end
  local file <close>, reason, code = io.open(path, "r+b")
  if not file and code ~= NO_SUCH_FILE then
    refuse("cannot write %s", reason)
  end
  return file and file:seek("end") or 0
end

--- Unlike opening, this also finds a symbolic link that leads nowhere.
---@param path string
---@return boolean
local function exists(path)
  return select(3, os.rename(path, path)) ~= NO_SUCH_FILE
end

---@param path string
---@return string
local function free_name(path)
  local number = 1
  while exists(path .. "." .. number) do
    number = number + 1
  end
  return path .. "." .. number
end

--- Renames a file that holds anything to PATH.1, or the first number that is free.
---@param path string
function outputs.set_aside(path)
  if length_of(path) > 0 then
    local other = free_name(path)
    assert(os.rename(path, other))
    print(("kept the earlier %s as %s"):format(path, other))
  end
end

--- Refuses a file that holds anything.
---@param path string
---@param option string
---@param remedy string
function outputs.check_unused(path, option, remedy)
  if length_of(path) > 0 then
    refuse("%s would overwrite %s, which already exists; %s", option, path, remedy)
  end
end

--- A file that could not be written is refused before the training that it would lose. Each new one is made for a
--- moment, which also shows whether two options lead to one file, however they spell it.
---@param files { option: string, path: string }[]
function outputs.check_writable(files)
  local new, made, problem = {}, {}, nil
  for _, file in ipairs(files) do
    new[#new + 1] = length_of(file.path) == 0 and not exists(file.path) and file or nil
  end
  for _, file in ipairs(new) do
    if exists(file.path) then
      problem = ("%s names %s, which another option writes too; name another file"):format(file.option, file.path)
      break
    end
    local trial <close>, reason = io.open(file.path, "ab")
    if not trial then
      problem = "cannot write " .. reason
      break
    end
    made[#made + 1] = file.path
  end
  for _, path in ipairs(made) do
    os.remove(path)
  end
  if problem then
    refuse("%s", problem)
  end
end

--- The greatest step in a file of metrics, or nil if it holds anything else. A crash may have cut its last line short.
---@param path string
---@return number?
local function last_step_in(path)
  local file <close> = assert(io.open(path, "rb"))
  if file:read(2) ~= '{"' then -- so that a long text is not read
    return nil
  end
  file:seek("set")
  local last = 0
  for line in file:lines("L") do
    local is_json, record = pcall(json.decode, line)
    if is_json and type(record) == "table" and type(record.step) == "number" then
      last = math.max(last, record.step)
    elseif is_json or line:sub(-1) == "\n" then
      return nil
    end
  end
  return last
end

--- Refuses a file that holds anything but metrics.
---@param path string
function outputs.check_metrics(path)
  if length_of(path) > 0 and not last_step_in(path) then
    refuse("--metrics would overwrite %s, which holds something other than metrics; name another file", path)
  end
end

--- Keeps a copy of the metrics if the log is about to drop any: all of them, or those after the step that it resumes.
---@param path string
---@param resumed_step? integer
function outputs.keep_metrics(path, resumed_step)
  if length_of(path) == 0 or resumed_step and last_step_in(path) <= resumed_step then
    return
  end
  local other = free_name(path)
  local old <close>, copy = assert(io.open(path, "rb")), assert(io.open(other, "wb"))
  for block in old:lines(1 << 20) do
    assert(copy:write(block))
  end
  assert(copy:close())
  print(("kept the earlier %s as %s"):format(path, other))
end

return outputs
