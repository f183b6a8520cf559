--- Builds the report that dist.verify returns and prints.

---@class lk.VerifyReport
---@field ok boolean
---@field ranks integer
---@field has_step boolean the weights after a step were compared too
---@field parameters { [integer]: lk.Finding, [string]: lk.Finding } in order, and by name
local Report = { __name = "lockstep.VerifyReport" }

function Report:__tostring()
  local lines, advice, given, width, wrong = {}, {}, {}, 0, 0
  for _, finding in ipairs(self.parameters) do
    width, wrong = math.max(width, #finding.name), wrong + (finding.ok and 0 or 1)
  end
  for i, finding in ipairs(self.parameters) do
    local how = finding.is_step and "after the step" or ("by %.2g"):format(finding.difference)
    local verdict = finding.ok and "agrees" or ("differs %s: %s"):format(how, finding.cause)
    lines[i] = ("\n  %s%s  %s"):format(finding.name, (" "):rep(width - #finding.name), verdict)
    if finding.advice and not given[finding.advice] then
      advice[#advice + 1], given[finding.advice] = "\n" .. finding.advice, true
    end
  end
  local count = #self.parameters
  return ("dist.verify: %d of %d %s on %d rank%s %s one process%s%s"):format(self.ok and count or wrong, count,
    self.has_step and "gradients and steps" or "gradients", self.ranks, self.ranks == 1 and "" or "s",
    self.ok and "agree with" or "differ from", table.concat(lines), table.concat(advice))
end

---@param findings lk.Finding[]
---@param ranks integer
---@param has_step boolean
---@return lk.VerifyReport
return function(findings, ranks, has_step)
  local report = setmetatable({ ok = true, ranks = ranks, has_step = has_step, parameters = {} }, Report)
  for i, finding in ipairs(findings) do
    report.ok = report.ok and finding.ok
    report.parameters[i], report.parameters[finding.name] = finding, finding
  end
  return report
end
