-- The replay of PyTorch's samples is a slow check. These specs give it a few recorded calls, and need no Python.
local json = require("lockstep.json")
local lk = require("lockstep")
local process = require("support.process")

local path = package.path
package.path = "scripts/opinfo/?.lua;" .. path
local check, differences, translate = require("check"), require("differences"), require("translate")
package.path = path

local function tensor(first, shape, requires_grad)
  return { tensor = "float32", first = first, shape = shape, requires_grad = requires_grad }
end

--- The sum of { { 1, 2 }, { 3, 4 } } along PyTorch's dimension 0, with the given fields changed.
local function verdict(changes)
  local vectors = { float32 = lk.tensor({ 1, 2, 3, 4, 4, 6, 0.625, -0.375, 0.625, -0.375 }) }
  local call = {
    method = json.null,
    args = { tensor(0, { 2, 2 }, true), 0 },
    names = { {}, { "dim" } },
    kwargs = {},
    results = { tensor(4, { 2 }) },
    gradients = { tensor(6, { 2, 2 }) },
  }
  for key, value in pairs(changes) do
    call[key] = value
  end
  return (check("sum", translate.callee("sum"), call, translate.reader(vectors, "cpu")))
end

describe("the replay of OpInfo", function()
  it("adds 1 to a dimension, by position or by name", function()
    assert.equal("right", verdict({}))
    assert.equal("right", verdict({ args = { tensor(0, { 2, 2 }, true) }, kwargs = { dim = 0 } }))
  end)

  it("finds a wrong value, shape, gradient or number of results", function()
    assert.equal("wrong", verdict({ results = { tensor(3, { 2 }) } }))
    assert.equal("wrong", verdict({ results = { tensor(4, { 1, 2 }) } }))
    assert.equal("wrong", verdict({ gradients = { tensor(5, { 2, 2 }) } }))
    assert.equal("wrong", verdict({ results = { tensor(4, { 2 }), tensor(4, { 2 }) } }))
  end)

  it("counts an error as a refusal", function()
    assert.equal("refused", verdict({ kwargs = { unheard_of = true } }))
  end)

  it("excuses just the differences that the manual lists", function()
    local rows = {}
    for i, difference in ipairs(differences) do
      local names = difference.ops:gsub("nn%.functional", "F"):gsub(" ", "`, `")
      rows[i] = ("| `%s` | %s |\n"):format(names, difference.text)
    end
    local listed = process.read_file("docs/pytorch.md"):match("### Results that differ.-|%-%-%-|%-%-%-|\n(.-\n)\n")
    assert.equal(table.concat(rows), listed)
  end)
end)
