local compiler = require("project.compiler")
local expect = require("support.expect")
local process = require("support.process")
local target = require("support.target")

-- Minimises (w - 2)^2 by gradient descent, through DDP and SGD, with nothing but lockstep.h.
local PROGRAM = [[
#include <lockstep.h>
#include <stdio.h>

static lk_status step(lk_reducer *reducer, lk_optimizer *sgd, lk_tensor *w) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(LK_APPLY(sub, &y, LK_TENSOR(w), LK_REAL(2)));
  LK_TRY(lk_reducer_tag(reducer, y, &y));
  LK_TRY(LK_APPLY(square, &y, LK_TENSOR(y)));
  LK_TRY(lk_backward(y, NULL, false));
  LK_TRY(lk_optimizer_step_sgd(sgd, &(lk_sgd_settings){.lr = 0.25}));
  return lk_optimizer_zero_grad(sgd);
}

static lk_status train(void) {
  LK_AUTO lk_tensor *w = NULL;
  lk_reducer_options options = {.bucket_bytes = 1 << 20};
  lk_reducer *reducer = NULL;
  lk_optimizer *sgd = NULL;
  lk_scalar value;
  LK_TRY(lk_init());
  LK_TRY(lk_group_world(&options.group));
  LK_TRY(lk_full(&(lk_shape){0}, lk_scalar_real(0), LK_FLOAT32, lk_device_cpu(), &w));
  LK_TRY(lk_tensor_set_requires_grad(w, true));
  LK_TRY(lk_reducer_new(&(lk_tensor_list){&w, 1}, (const char *[]){"w"}, &options, &reducer));
  LK_TRY(lk_optimizer_new(&(lk_tensor_list){&w, 1}, &sgd));
  for (int i = 0; i < 3; i++) LK_TRY(step(reducer, sgd, w));
  lk_optimizer_free(sgd);
  lk_reducer_release(reducer);
  LK_TRY(lk_tensor_item(w, &value));
  printf("%g\n", value.as.real);
  return LK_APPLY(matmul, &w, LK_TENSOR(w), LK_TENSOR(w));
}

int main(void) { return train() == LK_ERROR_ARGUMENT ? puts(lk_error_message()) < 0 : 1; }
]]

-- Rank r's gradient is 2r + 1 in each backward. The first is inside LK_NO_SYNC, whose scope ends with its block.
local ACCUMULATION = [[
#include <lockstep.h>
#include <stdio.h>

static lk_status backward(lk_reducer *reducer, lk_tensor *w) {
  LK_AUTO lk_tensor *y = NULL;
  lk_scalar value;
  LK_TRY(LK_APPLY(mul, &y, LK_TENSOR(w), LK_REAL(2 * lk_job_rank() + 1)));
  LK_TRY(lk_reducer_tag(reducer, y, &y));
  LK_TRY(lk_backward(y, NULL, false));
  LK_TRY(lk_tensor_item(lk_tensor_grad(w), &value));
  printf("%g after %d;", value.as.real, (int)lk_reducer_get_stats(reducer).reductions);
  return LK_OK;
}

static lk_status accumulate(void) {
  LK_AUTO lk_tensor *w = NULL;
  lk_reducer_options options = {.bucket_bytes = 1 << 20};
  lk_reducer *reducer = NULL;
  LK_TRY(lk_init());
  LK_TRY(lk_group_world(&options.group));
  LK_TRY(lk_full(&(lk_shape){0}, lk_scalar_real(0), LK_FLOAT32, lk_device_cpu(), &w));
  LK_TRY(lk_tensor_set_requires_grad(w, true));
  LK_TRY(lk_reducer_new(&(lk_tensor_list){&w, 1}, (const char *[]){"w"}, &options, &reducer));
  {
    LK_NO_SYNC(reducer);
    LK_TRY(backward(reducer, w));
  }
  LK_TRY(backward(reducer, w));
  lk_reducer_release(reducer);
  return lk_job_finish();
}

int main(int count, char **arguments) {
  if (count == 1) return accumulate() != LK_OK;
  lk_launch_options options = {.command = (const char *[]){arguments[0], NULL}, .ranks = 2, .timeout = 60};
  int status = 0;
  return lk_init() != LK_OK || lk_launch(&options, &status) != LK_OK || status;
}
]]

local function build(command, source, folder)
  return compiler.build(command, source, folder.path .. "/program")
end

--- The functions that the header declares, each with its result and its parameters.
local function declared_functions()
  local found = {}
  for result, name, list in process.read_file("core/lockstep.h"):gmatch("\nLK_EXTERN ([^(]-)(lk_[%w_]+)%(([^)]*)%)") do
    local parameters = {}
    for parameter in list:gsub("^void$", ""):gmatch("%s*([^,]+)") do
      parameters[#parameters + 1] = parameter
    end
    found[#found + 1] = { result = result, name = name, parameters = parameters }
  end
  return found
end

-- Objects for the parameters that are not being given NULL. Any other pointer gets zeroed memory.
local OBJECTS = [[
#include <lockstep.h>
#include <stdio.h>
#include <string.h>
static lk_tensor *tensor; static lk_device *device; static lk_group *group; static const lk_op *op;
static lk_reducer *reducer; static lk_optimizer *optimizer; static lk_work *work; static lk_archive *archive;
static lk_tensor_list tensor_list = {&tensor, 1};
static const char *names[] = {"name"};
static int64_t memory[256][32], used;
static void *zeroed(void) { return memset(memory[used++ % 256], 0, 256); }
static lk_status make_objects(void) {
  LK_TRY(lk_full(&(lk_shape){0}, lk_scalar_real(0), LK_FLOAT32, device = lk_device_cpu(), &tensor));
  LK_TRY(lk_tensor_set_requires_grad(tensor, true));
  LK_TRY(lk_group_world(&group) || lk_op_find("relu", &op) || lk_reducer_new(&tensor_list, names, NULL, &reducer));
  LK_TRY(lk_optimizer_new(&tensor_list, &optimizer) || lk_collective_start(group, zeroed(), &work));
  return lk_archive_save("name", &tensor_list, names) || lk_archive_load("name", device, &archive);
}
int main(void) {
  if (make_objects()) return puts(lk_error_message());
]]

-- The parameters for which the header gives NULL a meaning.
local MAY_BE_NULL = " device_synchronize.device tensor_wrap.strides op_call.arguments op_apply.arguments linear.bias "
  .. "tensor_set_grad.grad backward.gradient gradients.gradient collective.result work_wait.result reducer_new.options "

local function valid_value(parameter)
  local object = parameter:match("lk_(%a+) %*%a")
  if parameter:find("^lk_scalar %a") then
    return "lk_scalar_real(0)"
  elseif not parameter:find("*", 1, true) then
    return "0"
  elseif parameter:find("^const lk_tensor_list") then
    return "&tensor_list"
  elseif parameter:find("^const char") then
    return parameter:find("names") and "names" or '"name"'
  end
  return object and OBJECTS:find("%*" .. object .. ";") and object or "zeroed()"
end

--- A program that gives NULL to each pointer of each function in turn, and prints those that wrongly succeed.
local function null_program()
  local lines = { OBJECTS }
  for _, declared in ipairs(declared_functions()) do
    for place, parameter in ipairs(declared.name ~= "lk_error_set" and declared.parameters or {}) do
      local values, label = {}, declared.name:sub(4) .. "." .. parameter:match("[%w_]+$")
      for i, other in ipairs(declared.parameters) do
        values[i] = i == place and "NULL" or valid_value(other)
      end
      local call = ("%s(%s)"):format(declared.name, table.concat(values, ", "))
      local must_fail = declared.result == "lk_status " and not MAY_BE_NULL:find(" " .. label .. " ", 1, true)
      lines[#lines + 1] = parameter:find("*", 1, true)
        and (must_fail and ('if (%s == LK_OK) puts("%s");'):format(call, label) or call .. ";") or nil
    end
  end
  assert.is_true(#lines > 100)
  return table.concat(lines, "\n") .. '\nputs("done"); }\n'
end

describe("lockstep.h", function()
  if process.is_sanitized then
    return pending("builds programs (they would need the same sanitizer)")
  end

  it("lets a C program train, and read its errors, with no Lua", function()
    local folder <close> = process.folder()
    local program = build("cc -std=c11", folder.write("train.c", PROGRAM), folder)
    local expected = "1.75\nmatmul: shapes [] and [] cannot be multiplied: a scalar is no matrix\n"
    assert.equal(expected, process.run({ program }).output)
    assert.no.matches("liblua", process.run({ "ldd", program }).output)
  end)

  it("builds the example, whose ranks see different data and end with the same weights", function()
    local folder <close> = process.folder()
    local program = build("cc -std=c11 -pedantic", "examples/train.c", folder)
    local alone, together = process.run({ program }), process.run({ program, 2 })
    assert.same({ 0, 0 }, { alone.status, together.status })
    local fit = together.output:match("%[0%] (y = .-\n)")
    assert.equal(fit, together.output:match("%[1%] (y = .-\n)"))
    assert.not_equal(alone.output, fit)
    local a, b, bias = fit:match("y = (%S+) a (%S+) b (%S+)")
    expect.close({ 2, -3, 1 }, { tonumber(a), tonumber(b), tonumber(bias) }, 0.01)

    local refused = process.run({ program, 0 })
    assert.equal(1, refused.status)
    expect.contains(refused.stderr, "the number of ranks must be from 1")
  end)

  it("keeps gradients local inside LK_NO_SYNC, and averages all of them afterwards", function()
    local folder <close> = process.folder()
    local result = process.run({ build("cc -std=c11", folder.write("accumulate.c", ACCUMULATION), folder), "launch" })
    assert.equal(0, result.status, result.output)
    expect.contains(result.stdout, "[0] 1 after 0;4 after 1;")
    expect.contains(result.stdout, "[1] 3 after 0;4 after 1;")
  end)

  it("stands alone, and is all that its library exports", function()
    assert.no.matches('#include "', process.read_file(compiler.prefix .. "/include/lockstep.h"))
    local library, declared, exported = compiler.prefix .. "/lib/liblockstep.so", {}, {}
    for _, found in ipairs(declared_functions()) do
      declared[found.name .. "@@LOCKSTEP_1"] = true
    end
    for kind, name in process.run({ "nm", "-D", "--defined-only", library }).stdout:gmatch("(%a) (%S+)\n") do
      exported[name] = kind ~= "A" or nil -- the version itself is an absolute symbol
    end
    assert.is_true(declared["lk_op_call@@LOCKSTEP_1"])
    assert.same(declared, exported)
    assert.matches("SONAME%s+liblockstep%.so%.1\n", process.run({ "objdump", "-p", library }).stdout)

    local folder <close> = process.folder()
    local source = folder.write("inside.c", "int lk_core_count(void); int main(void) { return lk_core_count(); }")
    assert.matches("undefined reference", compiler.attempt("cc", source, folder.path .. "/inside").output)
  end)

  it("answers NULL, for any pointer of any function, with a status", function()
    local folder <close> = process.folder()
    local result = process.run({ build("cc", folder.write("null.c", null_program()), folder) }, { cwd = folder.path })
    assert.same({ 0, "done\n" }, { result.status, result.output })
  end)

  describe("in one process", function()
    local folder, program
    lazy_setup(function()
      folder = process.folder()
      program = build("cc -std=c11 -pthread", "tests/project/c_api/calls.c", folder)
    end)
    lazy_teardown(function() local _ <close> = folder end)

    for _, part in ipairs({ "ops", "optimizers", "memory", "threads", "definitions", "random_arguments" }) do
      it("passes the checks of " .. part, function()
        local result = process.run({ program, part }, { cwd = folder.path })
        assert.same({ 0, "done\n" }, { result.status, result.output })
      end)
    end

    it("lists the ops that Lua has, with their signatures", function()
      local lines = {}
      for i, op in ipairs(require("lockstep.core").ops) do
        lines[i] = ("%s(%s)\n"):format(op.name, op.signature)
      end
      assert.equal(table.concat(lines) .. "done\n", process.run({ program, "list" }).output)
    end)
  end)

  describe("under lockstep run --no-python #device", function()
    local folder, program
    lazy_setup(function()
      folder = process.folder()
      program = build("cc -std=c11", "tests/project/c_api/ranks.c", folder)
    end)
    lazy_teardown(function() local _ <close> = folder end)

    local function run(...)
      local command = { process.lockstep, "run", "-n", 2, "--no-python", table.unpack(target.run_flags) }
      return process.run(table.move({ ... }, 1, select("#", ...), #command + 1, command))
    end

    it("trains, gathers with a gradient, and traces its ops", function()
      local result = run("--trace", folder.path .. "/trace.json", program, "--not-an-option", "none")
      assert.equal(0, result.status, result.output)
      expect.contains(result.stdout, "[0] -4 and 2 on 2 ranks", "[1] -4 and 2 on 2 ranks")
      expect.contains(process.read_file(folder.path .. "/trace.json"), '"mul"')
    end)

    for _, case in ipairs({
      { "start", "parameter w differs between rank 0 and rank 1. Every rank must start from the same values" },
      { "rate", "parameter w differs between rank 0 and rank 1, because the optimizer's lr differed" },
      { "last rate", "at exit, parameter w differs between rank 0 and rank 1" },
      { "nan", "the gradient of w holds a NaN or an infinity, which arose on rank 1" },
      { "extra call", "collective mismatch" },
      { "unused", "spare" },
      { "untagged", "pass the model's output through lk_reducer_tag" },
    }) do
      it("stops at the mistake: " .. case[1], function()
        local result = run(program, case[1])
        assert.equal(1, result.status, result.output)
        expect.contains(result.stderr, case[2])
      end)
    end

    it("finds a program on PATH, names one that is missing, and refuses what needs Lua", function()
      expect.contains(run("echo", "hello").stdout, "[0] hello", "[1] hello")
      local missing = run("no-such-program")
      assert.equal(1, missing.status)
      expect.contains(missing.stderr, "no-such-program", "no such file")
      expect.contains(run("--post-mortem", program).stderr, "--post-mortem needs a Lua script")
    end)
  end)

  it("can be included from C++", function()
    local folder <close> = process.folder()
    local source = "#include <lockstep.h>\n#include <cstdio>\nint main() { return lk_init() || !puts(lk_version()); }"
    local program = build("cc -x c++", folder.write("version.cpp", source), folder)
    assert.equal(require("lockstep").version .. "\n", process.run({ program }).output)
  end)
end)
