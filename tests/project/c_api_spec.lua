local expect = require("support.expect")
local process = require("support.process")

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

local PKG_CONFIG_PATH = require("lockstep.installation").prefix .. "/lib/pkgconfig"

--- Builds a program as a user would, and returns its path. pkg-config escapes any spaces, for `eval` to read.
local function build(compiler, source, folder)
  local program = folder.path .. "/program"
  local line = [[eval "$0"' -Wall -Wextra -Werror "$1" -o "$2" '"$(pkg-config --cflags --libs lockstep)"]]
  local built = process.run({ "sh", "-c", line, compiler .. " -Wno-missing-field-initializers", source, program },
    { env = { PKG_CONFIG_PATH = PKG_CONFIG_PATH } })
  assert.same({ 0, "" }, { built.status, built.output })
  return program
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

  it("can be included from C++", function()
    local folder <close> = process.folder()
    local source = "#include <lockstep.h>\n#include <cstdio>\nint main() { return lk_init() || !puts(lk_version()); }"
    local program = build("cc -x c++", folder.write("version.cpp", source), folder)
    assert.equal(require("lockstep").version .. "\n", process.run({ program }).output)
  end)
end)
