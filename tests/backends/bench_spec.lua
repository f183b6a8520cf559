local expect = require("support.expect")
local process = require("support.process")
local target = require("support.target")

local function run(python, ...)
  local result = process.run({ process.lockstep, "scripts/bench/gpu.lua", "--device", target.type, "--small",
    "--python", python, "--rounds", 1, "--seconds", 0, ... })
  return result, (result.stdout:gsub(" +", " "))
end

describe("the GPU benchmark #device", function()
  it("runs every workload on Lockstep alone when there is no PyTorch, and says so", function()
    local result, text = run("false")
    assert.equal(0, result.status, result.output)
    expect.contains(text, "PyTorch is not measured", "the figures mean nothing")
    for _, name in ipairs({ "mlp", "mlp-captured", "deep", "deep-captured", "gpt2", "gpt2-varying", "resnet50",
      "copy", "add-float32", "gelu-bfloat16", "layer_norm-float32", "softmax-bfloat16", "adamw" }) do
      assert.matches("\n| " .. name:gsub("%p", "%%%0") .. " | %d", text)
    end
    assert.equal("Timing round 1\n", (result.stderr:gsub("  %S+ +lockstep [%d.]+ %S+\n", "")))
    assert.matches("\n  adamw +lockstep %d", result.stderr)
  end)

  it("times the steps of the shipped GPT script", function()
    local result, text = run("false", "gpt2-script")
    assert.equal(0, result.status, result.output)
    assert.matches("\n| gpt2%-script | %d", text)
  end)

  it("puts the peer's times beside its own, and measures a copy for any bandwidth", function()
    local folder <close> = process.folder()
    local peer = folder.write("python", [[#!/bin/sh
      [ "$1" = -c ] && echo found 2.0 1 || printf 'result %s\n' 1000 512e-9 896e-9
    ]])
    assert(os.execute("chmod +x " .. process.quote(peer)))
    local result, text = run(peer, "adamw", "gpt2-compiled")
    assert.equal(0, result.status, result.output)
    assert.matches("\n| gpt2%-compiled | [^|]+ | 1000 s | %d+ × | 0%% / 0%% | 1 × met | %d+ |\n", text)
    assert.matches("\n| copy | [%d.]+ | 1%.00 | 1%.00 × | [^\n]+\n| adamw | [%d.]+ | 2%.00 | ", text)
  end)

  it("names the workloads when it is given another", function()
    expect.contains(run("false", "gpt3").stderr, "there is no workload 'gpt3'; choose from mlp, mlp-captured")
  end)
end)
