--- Reads the prompt's lines: through a line editor at a terminal, and otherwise straight from standard input.
local core = require("lockstep.core")
local screen = require("lockstep.shell.client.screen")

--- `read` returns a line, or nil at the end of input, or false if Ctrl-C abandoned the line.
---@class lk.Input
---@field is_terminal boolean
---@field read fun(prompt: string): string|false|nil
---@field remember fun(entry: string)

---@param session lk.Session
---@return boolean has_input
local function await_input(session)
  local has_input = session.connection:pump(0.2, true)
  session:show_news()
  return has_input
end

---@param session lk.Session
---@param first string? a line, or its start, that has already been read
---@return lk.Input
local function from_pipe(session, first)
  local function read()
    local line, has_ended = first or "", false
    first = nil
    while not (line:find("\n$") or has_ended or not next(session.connection.wires)) do
      if core.was_interrupted() then
        session:interrupt_waits()
      end
      local more = not await_input(session) and "" or core.read_input()
      line, has_ended = line .. (more or ""), not more
    end
    return line ~= "" and line:gsub("\r?\n$", "") or nil
  end
  return { is_terminal = false, read = read, remember = function() end }
end

---@return string?
local function history_path()
  local chosen, home = os.getenv("LOCKSTEP_HISTORY"), os.getenv("HOME")
  return chosen and (chosen ~= "" and chosen or nil) or not chosen and home and home .. "/.lockstep_history" or nil
end

---@param session lk.Session
---@param complete fun(text: string): string?, string?
---@return lk.Input
local function from_terminal(session, complete)
  local editor, path = require("lockstep.editor"), history_path()
  editor.open(path)
  local function await()
    screen.held = {}
    await_input(session)
    local news = table.concat(screen.held)
    screen.held = nil
    if core.was_interrupted() or not next(session.connection.wires) then
      return false
    end
    return news ~= "" and news or nil
  end
  return {
    is_terminal = true,
    read = function(prompt)
      local line = editor.read(prompt, await, complete)
      if not line then
        io.stdout:write("\n"):flush()
      end
      if line == false then
        session:interrupt_waits()
      end
      return line and line:gsub("\n$", "")
    end,
    remember = function(entry)
      if not editor.remember(entry, path) then
        screen.note("The history cannot be saved in %s.", path)
        path = nil
      end
    end,
  }
end

---@param session lk.Session
---@param complete fun(text: string): string?, string?
---@param first? string
---@return lk.Input
return function(session, complete, first)
  return core.terminals() and from_terminal(session, complete) or from_pipe(session, first)
end
