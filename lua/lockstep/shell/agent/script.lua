--- Loads a script so that it calls a function as it ends, while its locals are still there.

---@param path string
---@param on_end fun()
---@return function? chunk
---@return string? problem
return function(path, on_end)
  local plain, problem = loadfile(path, "t")
  if not plain then
    return nil, problem
  end
  local file <close> = assert(io.open(path, "rb"))
  local source = file:read("a"):gsub("^\xEF\xBB\xBF", ""):gsub("^#[^\n]*", "")

  local ending = 'require("lockstep.shell.agent.ending")'
  -- Nothing may follow a final `return`. A guard still sees the locals, though no longer shared with closures.
  local chunk = load(("%s\n;%s()"):format(source:gsub("\n$", ""), ending), "@" .. path, "t")
  package.loaded["lockstep.shell.agent.ending"] = setmetatable({}, {
    __call = function()
      on_end()
    end,
    __close = function(_, failure)
      return failure == nil and on_end()
    end,
  })
  return chunk or load(("local _ <close> = %s; %s"):format(ending, source), "@" .. path, "t") or plain
end
