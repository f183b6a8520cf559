local defer = require("lockstep.defer")

describe("a guard", function()
  local state
  local function undo()
    state = "as before"
  end

  it("keeps its change until the block ends", function()
    do
      local _ <close> = defer(undo, function() state = "changed" end)
      assert.equal("changed", state)
    end
    assert.equal("as before", state)
  end)

  it("undoes a change that fails midway, and passes its error on", function()
    assert.same({ false, "not enough memory" }, {
      pcall(defer, undo, function()
        state = "half changed"
        error("not enough memory", 0)
      end),
    })
    assert.equal("as before", state)
  end)
end)
