-- Plug-ins that add ops, built against an installation as a user's would be.
local compiler = require("project.compiler")
local expect = require("support.expect")
local installed = require("project.installed")
local process = require("support.process")

local FROM_C = [[
#include <lockstep.h>
#include <stdio.h>
static lk_status run(void) {
  LK_AUTO lk_tensor *x = NULL, *y = NULL;
  int before = lk_op_count();
  lk_scalar value;
  LK_REQUIRE(lk_plugin_load("failing.so") != LK_OK && lk_op_count() == before, "a failed plug-in left an op");
  LK_TRY(lk_plugin_load("swish.so"));
  LK_TRY(lk_plugin_load("./swish.so"));
  LK_TRY(lk_full(&(lk_shape){0}, lk_scalar_real(3), LK_FLOAT32, lk_device_cpu(), &x));
  LK_TRY(LK_APPLY(swish, &y, LK_TENSOR(x), LK_INTEGER(0)));
  LK_TRY(lk_tensor_item(y, &value));
  printf("%d: %s gives %g\n", lk_op_count() - before, lk_op_signature(lk_op_at(before)), value.as.real);
  return LK_OK;
}
int main(void) { return run() != LK_OK && puts(lk_error_message()); }
]]

local FROM_LUA = [[
local lk = require "lockstep"
local function failure(...) print((select(2, pcall(...)))) end
local swish = lk.load_plugin("swish.so").swish
assert(swish == lk.swish and swish == lk.load_plugin("swish.so").swish)
local x = lk.randn({ 3, 4 }, { dtype = "float64", requires_grad = true })
assert(lk.allclose(x.T:swish{ beta = 2 }, x.T * (2 * x.T):sigmoid()))
assert(lk.autograd.gradcheck(function(t) return t.T:swish(0.5) end, { x }))
local function gradient(y) x.grad = nil y:sum():backward() return x.grad end
assert(lk.equal(gradient(swish(x * 2)), gradient(lk.autograd.checkpoint(function(t) return swish(t * 2) end, x))))
print(x:swish().grad_fn, require("lockstep.help").describe(swish, "lk.swish").text)

local input = x * 1
local y = swish(input)
input:detach():zero_()
failure(y:sum().backward, y:sum())
failure(swish, lk.ones({ 2 }, { dtype = "int64" }))
failure(swish, x, "two")
for _, path in ipairs({ "absent.so", "use.lua", "failing.so", "clashing.so" }) do failure(lk.load_plugin, path) end
assert(lk.halfway == nil and x.shape[1] == 3)
]]

local DEFINES = [[
#include <lockstep.h>
static lk_status forward(const lk_call *call, lk_tensor **out) { return LK_APPLY(neg, out, call->in[0]); }
lk_status lk_plugin_init(void) {
  LK_TRY(lk_op_define(&(lk_op_definition){"%s", "tensor x -> tensor", "", forward}));
  return %s;
}
]]

describe("a plug-in that is built against an installed prefix", function()
  if process.is_sanitized then
    return pending("is loaded (it would need the same sanitizer)")
  end
  local folder, prefix, program

  lazy_setup(function()
    folder = process.folder()
    prefix = folder.path .. "/prefix"
    program = installed.under(prefix)
    for name, source in pairs({
      swish = prefix .. "/share/lockstep/examples/swish.c",
      failing = folder.write("failing.c", DEFINES:format("halfway", 'LK_FAIL(7, "no licence")')),
      clashing = folder.write("clashing.c", DEFINES:format("shape", "LK_OK")),
    }) do
      compiler.build("cc -shared -fPIC -fvisibility=hidden", source, ("%s/%s.so"):format(folder.path, name), prefix)
    end
  end)
  lazy_teardown(function() local _ <close> = folder end)

  it("adds its op for C", function()
    local user = compiler.build("cc", folder.write("use.c", FROM_C), folder.path .. "/use", prefix)
    assert.equal("1: tensor x, number beta = 1 -> tensor gives 1.5\n",
      process.run({ user }, { cwd = folder.path }).output)
  end)

  it("adds its op for Lua, with a gradient, help and checks", function()
    local result = process.run({ program, folder.write("use.lua", FROM_LUA) }, { cwd = folder.path })
    assert.equal(0, result.status, result.output)
    expect.contains(result.stdout, "swish\tx times the sigmoid of beta times x.", "modified in place",
      "swish: kernel swish is not defined for int64 on cpu", "swish: beta must be a number",
      "cannot load the plug-in absent.so: No such file", "invalid ELF header",
      "cannot load the plug-in failing.so: no licence", "clashing.so defines the op shape, but")
  end)
end)
