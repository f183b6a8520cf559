-- The C API from a second language.
local compiler = require("project.compiler")
local expect = require("support.expect")
local process = require("support.process")

local GUILE = { "guile", "--no-auto-compile", "-L", "examples/guile" }

local function run(ranks, ...)
  local command = { process.lockstep, "run", "-n", ranks, "--device", "cpu", "--no-python", table.unpack(GUILE) }
  table.move({ ... }, 1, select("#", ...), #command + 1, command)
  return process.run(command, { env = { GUILE_EXTENSIONS_PATH = compiler.prefix .. "/lib" } })
end

local function evaluate(ranks, source)
  return run(ranks, "-c", "(use-modules ((lockstep) #:prefix lk:)) (lk:run-rank (lambda () " .. source .. "))")
end

describe("examples/guile", function()
  if process.is_sanitized then
    return pending("loads the library into Guile (which would need the same sanitizer)")
  elseif process.run({ "sh", "-c", "command -v guile" }).status ~= 0 then
    return pending("needs Guile (Debian's guile-3.0)")
  end

  it("trains on 2 ranks to the same bits as examples/train.c", function()
    local folder <close> = process.folder()
    local source = folder.write("exact.c", process.read_file("examples/train.c"):gsub("%%%+?%.6f", "%%a") .. "")
    local in_c = process.run({ compiler.build("cc -std=c11", source, folder.path .. "/train"), 2 })
    local in_scheme = run(2, "examples/guile/train.scm")
    assert.same({ 0, 0 }, { in_c.status, in_scheme.status }, in_scheme.output)
    for rank = 0, 1 do
      local expected = { in_c.stdout:match("%[" .. rank .. "%] y = (%S+) a (%S+) b (%S+)") }
      local found = { in_scheme.stdout:match("%[" .. rank .. "%] y = (%S+) a %+ (%S+) b %+ (%S+)") }
      for i = 1, 3 do
        assert.matches("^%-?0x", expected[i])
        assert.equal(tonumber(expected[i]), tonumber(found[i]))
      end
    end
  end)

  it("has every declared op, and frees dead tensors from its finalizers' thread", function()
    local result = evaluate(1, [[
      (define x (lk:reshape (lk:arange 6.0) '(2 3)))
      (write (list (lk:shape (lk:sum x 0 #:keepdim #t)) (lk:equal x x) (map lk:tensor->list (lk:split x 1))
                   (lk:tensor->list (lk:cat (list x x) 1)) (lk:tensor->list (lk:sum x))
                   (call-with-values (lambda () (lk:max x 1)) (lambda (top at) (lk:tensor->list at)))))
      (module-for-each (lambda (name _) (format #t " ~a " name)) (resolve-interface '(lockstep)))
      (do ((i 0 (1+ i))) ((= i 200)) (lk:empty '(10000 1000)))
      (display ((@ (ice-9 textual-ports) get-string-all) (open-input-file "/proc/self/status")))]])
    assert.equal(0, result.status, result.output)
    expect.contains(result.stdout, "((1 3) #t ((0.0 1.0 2.0) (3.0 4.0 5.0)) "
      .. "(0.0 1.0 2.0 0.0 1.0 2.0 3.0 4.0 5.0 3.0 4.0 5.0) (15.0) (2.0 2.0))")
    for _, op in ipairs(require("lockstep.core").ops) do
      expect.contains(result.stdout, " " .. op.name .. " ")
    end
    local peak_gib = tonumber(result.stdout:match("VmPeak:%s*(%d+)")) / 2 ^ 20
    assert(peak_gib < 4, ("8 GB of dead tensors took %.1f GiB"):format(peak_gib))
  end)

  it("gives the launcher the rank and the cause of a failure", function()
    local result = evaluate(2, "(when (= (lk:rank) 1) (lk:matmul (lk:ones '(2 3)) (lk:ones '(2 3))))")
    assert.equal(1, result.status)
    expect.contains(result.stderr, "rank 1 failed", "matmul: shapes [2, 3] and [2, 3] cannot be multiplied")
  end)
end)
