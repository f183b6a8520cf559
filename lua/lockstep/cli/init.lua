--- The `lockstep` command. Returns its exit status.
local usage = require("lockstep.cli.usage")

local NOT_OFFERED = { shell = true, attach = true, doctor = true }

---@param words string[]
---@return integer
return function(words)
  local first = words[1]
  if first == "run" then
    return require("lockstep.cli.run")(table.move(words, 2, #words, 1, {}))
  elseif first == "repro" then
    return require("lockstep.cli.repro")(table.move(words, 2, #words, 1, {}))
  elseif first == "-h" or first == "--help" or first == "help" then
    print(usage.HELP)
    return 0
  elseif first == "--version" then
    print("lockstep " .. require("lockstep.core").version_string)
    return 0
  elseif NOT_OFFERED[first] then
    return usage.reject(("`lockstep %s` is not offered yet (a script of that name is ./%s)"):format(first, first))
  elseif first == "--" then
    table.remove(words, 1)
  elseif first and first:find("^%-") then
    return usage.reject(("unknown option '%s'; options such as -n belong to `lockstep run`"):format(first))
  end
  local problem = usage.script_problem(words[1])
  if problem then
    return usage.reject(problem)
  end
  return require("lockstep.cli.script")(words[1], table.move(words, 2, #words, 1, {}))
end
