--- Writes the explanation that `lockstep repro` prints for a reproduction.
local explain = {}

local WIDTH, MOST_LINES = 100, 40

---@param label string
---@param text string?
local function paragraph(label, text)
  if not text then
    return
  end
  local line = ("%-8s"):format(label)
  for word in text:gmatch("%S+") do
    if #line > 8 and #line + #word >= WIDTH then
      print(line)
      line = (" "):rep(8)
    end
    line = line .. " " .. word
  end
  print(line)
end

---@param text string
---@param most number how many of its last lines to show
local function quote(text, most)
  local lines = {}
  for line in text:gmatch("[^\n]+") do
    lines[#lines + 1] = line
  end
  if #lines > most then
    print("  | ...")
  end
  for i = math.max(1, #lines - most + 1), #lines do
    print("  | " .. lines[i])
  end
end

---@param path string
---@param repro lk.Repro
---@param device string
function explain.heading(path, repro, device)
  print(repro.title .. "\n")
  paragraph("Symptom", repro.symptom)
  paragraph("Fix", repro.fix)
  paragraph("Source", repro.source)
  print(("File     %s\nRanks    %d, on %s"):format(path, repro.ranks, device))
end

---@param side "faulty"|"right"
---@param trial lk.Trial
function explain.trial(side, trial)
  print(("The %s side %s."):format(side, trial.verdict))
  quote(trial.output, MOST_LINES)
  quote(trial.report, math.huge)
end

return explain
