local expect = require("support.expect")
local json = require("dkjson")
local process = require("support.process")

--- Returns the job's result and each rank's spans, having checked that those of a track nest, as viewers require.
local function trace(source)
  local folder <close> = process.folder()
  local result = process.shell("lockstep run -n 2 --device cpu --trace t.json s.lua", source, { folder = folder })
  local spans, open = { [0] = {}, {} }, {}
  for _, event in ipairs(assert(json.decode(process.read_file(folder.path .. "/t.json"))).traceEvents) do
    if event.ph == "X" then
      table.insert(spans[event.pid], event)
      open[event.tid] = open[event.tid] or {}
      local ends = open[event.tid]
      while #ends > 0 and ends[#ends] <= event.ts + 1e-4 do
        table.remove(ends)
      end
      assert.is_true(event.dur >= 0 and event.ts + event.dur <= (ends[#ends] or math.huge) + 1e-4)
      ends[#ends + 1] = event.ts + event.dur
    end
  end
  return result, spans
end

local function find(spans, pattern)
  for _, span in ipairs(spans) do
    if span.name:find(pattern) then
      return span
    end
  end
  error("no span matches " .. pattern)
end

describe("--trace", function()
  it("shows every rank's ops beside the collectives that they overlap", function()
    local result, spans = trace([[
      local lk = require("lockstep")
      local gather = lk.dist.all_gather(lk.ones({ 2 }), { async = true })
      local sum = lk.dist.all_reduce(lk.ones({ 5 }), { async = true })
      lk.ones({ 8, 8 }):matmul(lk.ones({ 8, 8 }))
      gather:wait() sum:wait()
      local ddp = lk.nn.DDP(lk.nn.Linear(2, 2))
      ddp(lk.ones({ 1, 2 })):sum():backward()
    ]])
    assert.same({ 0, "" }, { result.status, result.output })
    for rank = 0, 1 do
      local op, sum = find(spans[rank], "^matmul$"), find(spans[rank], "^all_reduce$")
      assert.is_true(sum.ts < op.ts and op.ts + op.dur < sum.ts + sum.dur and op.tid ~= sum.tid)
      assert.equal("all_reduce(float32 [5], op = sum) at s.lua:3", sum.args.call)
      assert.equal("collective", find(spans[rank], "^all_reduce for .*bucket").cat)
    end
  end)

  it("is whole when a rank is killed, whatever bytes its names hold", function()
    local result, spans = trace([[
      local lk = require("lockstep")
      load("(...).barrier({ async = true })", "@\"\\\255\n")(lk.dist)
      if lk.dist.rank() == 1 then lk.dist.recv(lk.ones({ 1 }), 0, { async = true }) os.execute("kill -9 $PPID") end
      lk.sleep(100)
    ]])
    assert.equal(1, result.status)
    assert.is_true(find(spans[1], "^recv$").args.unfinished)
    assert.equal("barrier() at \"\\?\n:1", find(spans[1], "^barrier$").args.call)
  end)

  it("names a file that it cannot write", function()
    local result = process.shell("lockstep run --trace absent/t.json s.lua", "print('ran')")
    assert.same({ 1, "" }, { result.status, result.stdout })
    expect.contains(result.stderr, "cannot write the trace absent/t.json")
    result = process.shell("lockstep run --trace /dev/full s.lua", "")
    assert.equal(1, result.status)
    expect.contains(result.stderr, "No space left")
  end)
end)
