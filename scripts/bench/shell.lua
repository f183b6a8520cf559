-- Times the shell through pipes: lockstep scripts/bench/shell.lua --help
local argparse = require("argparse")
local lk = require("lockstep")

local parser = argparse("shell.lua", "Times how soon the shell's ranks answer their first line, and later ones.")
parser:option("-n --ranks", "The shell's ranks.", "4", math.tointeger)
parser:option("--rounds", "Shells to start.", "11", math.tointeger)
parser:option("--lines", "Lines of each kind for each shell.", "100", math.tointeger)
local settings = parser:parse(arg)

---@class bench.Measure
---@field name string
---@field line string whose answer is the number of ranks
---@field target number seconds
---@field [integer] number

---@type bench.Measure[]
local measures = {
  { name = "from the start to a first answer", line = "world", target = 0.2 },
  { name = "an expression", line = "world", target = 0.01 },
  { name = "a collective", line = "dist.all_reduce(lk.tensor(1):long()):item()", target = 0.01 },
}

local function run_round()
  local answers_path, expected = os.tmpname(), (" %d"):format(settings.ranks)
  os.remove(answers_path)
  assert(os.execute("mkfifo " .. answers_path))
  local started = lk.time()
  local command = ("exec '%s' shell -n %d --device cpu > %s"):format(arg[-1], settings.ranks, answers_path)
  local input <close> = assert(io.popen(command, "w"))
  local answers <close> = assert(io.open(answers_path))
  os.remove(answers_path)
  for index, measure in ipairs(measures) do
    for _ = 1, index == 1 and 1 or settings.lines do
      input:write(measure.line, "\n"):flush()
      local answer, now = answers:read("l"), lk.time()
      assert(answer and answer:match("^%b[](.*)") == expected, answer or "the shell ended")
      measure[#measure + 1], started = now - started, now
    end
  end
end

for _ = 1, settings.rounds do
  run_round()
end
print(("| %d ranks | Median | 90th percentile | Target |\n|---|---|---|---|"):format(settings.ranks))
for _, measure in ipairs(measures) do
  table.sort(measure)
  local median, slow = measure[math.ceil(#measure * 0.5)], measure[math.ceil(#measure * 0.9)]
  print(("| %s | %.2f ms | %.2f ms | %g ms |"):format(measure.name, 1e3 * median, 1e3 * slow, 1e3 * measure.target))
end
