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
  -- No statement may follow a final `return`, so such a script gets a <close> variable instead. That still sees the
  -- locals, but they are no longer shared with the script's closures.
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
