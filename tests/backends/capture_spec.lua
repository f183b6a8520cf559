local capture = require("backends.capture")
local expect = require("support.expect")
local gpu = require("backends.gpu")
local lk = require("lockstep")
local nn, F, optim = lk.nn, lk.nn.functional, lk.optim

describe("lk.capture on the CPU", function()
  it("calls the function every time, with its arguments and results as they are", function()
    local x, runs = lk.ones({ 2 }), 0
    local captured = lk.capture(function(given, ...)
      runs = runs + given:sum():item()
      return given, ...
    end)
    for call = 1, 4 do
      local results = table.pack(captured(x, nil, "a", nil))
      assert.same({ 4, true, "a", 2 * call }, { results.n, rawequal(x, results[1]), results[3], runs })
    end
  end)

  it("needs a function", function()
    expect.raises(function() lk.capture(3) end, "capture_spec.lua:", "capture: its argument must be a function")
    expect.raises(function() lk.capture(print, { warm_up = 3 }) end, "capture: ", "warm_up")
  end)
end)

describe("lk.capture on a GPU #device", function()
  local on_cuda, on_simulator = gpu.spec_makers(it, pending)
  local device = "cuda"

  local function training(model, optimizer)
    return function(x, y)
      optimizer:zero_grad()
      local loss = F.cross_entropy(model(x), y)
      loss:backward()
      optimizer:step()
      return loss
    end
  end

  for name, options in pairs({ SGD = { lr = 0.1, momentum = 0.9, dampening = 0.1 }, Adam = {}, AdamW = {} }) do
    on_cuda(("trains as ordinary calls do, with %s, a schedule, dropout and batch norm"):format(name), function()
      assert.equal(2, capture.compare(function(wrap)
        lk.manual_seed(3)
        local model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2)):to(device)
        local optimizer = optim[name](model:parameters(), options)
        local schedule, losses = optim.lr_scheduler.ExponentialLR(optimizer, 0.8), {}
        local step = wrap(function(x, y)
          local loss = F.cross_entropy(model(x), y)
          loss:backward()
          nn.utils.clip_grad_norm_(model:parameters(), 0.5)
          optimizer:step()
          optimizer:zero_grad()
          schedule:step()
          return loss
        end)
        for i = 1, 6 do
          losses[i] = step(capture.batch(i, device))
          lk.rand({ i }) -- moves the generator between replays
          optimizer.param_groups[1].weight_decay = i / 100
        end
        return { losses, model:state_dict(), optimizer:state_dict(), schedule:state_dict(), lk.rand({ 2 }) }
      end))
    end)
  end

  on_cuda("captures again for another shape, dtype, argument or scope, and keeps the earlier captures", function()
    assert.equal(10, capture.compare(function(wrap)
      local weight, results = nn.Parameter(lk.ones({}, { device = device })), {}
      local scale = wrap(function(batch, factor)
        local y = batch.x * factor * weight
        return { y = y, flag = y.requires_grad }, factor
      end)
      for i = 1, 4 do
        local x = capture.batch(i, device)
        for _, arguments in ipairs({ { x, 2 }, { x:narrow(1, 2, 3), 2 }, { x:double(), 2 }, { x, 3 } }) do
          results[#results + 1] = { scale({ x = arguments[1] }, arguments[2]) }
        end
        results[#results + 1] = { lk.no_grad(scale, { x = x }, 2) }
      end
      return results
    end))
  end)

  on_cuda("follows modes, upvalues, fields, hooks and parameters that change between calls", function()
    local runs = capture.compare(function(wrap)
      local model = nn.Sequential(capture.model(device), nn.Dropout(0.5))
      local optimizer, settings, shift, results = optim.Adam(model:parameters()), { gain = 1 }, 0, {}
      local train = training(function(x)
        return model(x + shift) * settings.gain
      end, optimizer)
      local step, first, handle, saved = wrap(train), model[1][1], nil, nil
      local changes = {
        function() model:eval() end,
        function() model:train() end,
        function() shift = 1 end,
        function() settings.gain = 2 end,
        function() model[2].p = 0.25 end,
        function() first.bias:requires_grad_(false) end,
        function() first.bias:requires_grad_(true) end,
        function() handle = first.weight:register_hook(function(grad) return -grad end) end,
        function() handle.remove() end,
        function() first:register_forward_hook(function(_, _, y) return y * 2 end) end,
        function() first.bias = nn.Parameter(lk.ones({ 5 }, { device = device })) end,
        function() saved = optimizer:state_dict() end,
        function() optimizer:load_state_dict(saved) end,
        function() model:to("cpu"):to(device) end,
      }
      for i = 0, 4 * #changes + 3 do
        if i > 0 and i % 4 == 0 then
          changes[i // 4]()
        end
        results[i + 1] = step(capture.batch(i, device))
      end
      return { results, model:state_dict() }
    end)
    assert.is_true(runs < 30)
  end)

  on_cuda("accumulates gradients, and leaves alone those that the script keeps", function()
    assert.equal(4, capture.compare(function(wrap)
      local model, kept = capture.model(device), {}
      local optimizer = optim.SGD(model:parameters(), { lr = 0.5 })
      local accumulate = wrap(function(x, y)
        F.cross_entropy(model(x), y):backward()
      end)
      for i = 1, 12 do
        accumulate(capture.batch(i, device))
        if i % 3 == 0 then
          kept[#kept + 1] = model[1].weight.grad
          optimizer:step()
          optimizer:zero_grad()
        end
      end
      return { kept, model:state_dict() }
    end))
  end)

  on_cuda("takes inputs from the CPU, keeps constants, changes an argument in place, and nests", function()
    assert.same({ 2, 2 }, { capture.compare(function(wrap)
      local results = {}
      local inner = wrap(function(x)
        return x + lk.tensor({ 1, 2, 3 }, { device = device })
      end)
      local outer = wrap(function(x, total)
        return total:add_(inner(x:to(device))):sum()
      end)
      for i = 1, 5 do
        local total = lk.full({ 4, 3 }, i, { dtype = "float32", device = device })
        results[i] = { outer(capture.batch(i, "cpu"), total), total }
      end
      return results
    end) })
  end)

  on_cuda("repeats the dropout of attention and of a checkpointed segment, under autocast", function()
    assert.equal(2, capture.compare(function(wrap)
      local model, losses = capture.model(device), {}
      local step = wrap(training(function(x)
        local h = lk.autograd.checkpoint(F.dropout, model[1](x), 0.5):reshape({ 1, 1, 4, 5 })
        h = F.scaled_dot_product_attention(h, h, h, { dropout_p = 0.3, is_causal = true })
        return lk.autocast("bfloat16", model[3], h:reshape({ 4, 5 })):float()
      end, optim.SGD(model:parameters(), { lr = 0.1 })))
      for i = 1, 5 do
        losses[i] = step(capture.batch(i, device))
      end
      return { losses, model:state_dict() }
    end))
  end)

  on_cuda("computes with the rate of the moment, if it reads that", function()
    capture.compare(function(wrap)
      local optimizer, results = optim.SGD({ nn.Parameter(lk.ones({}, { device = device })) }), {}
      local schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
      local by_group = wrap(function(x) return x * optimizer.param_groups[1].lr end)
      local by_schedule = wrap(function(x) return x * schedule:get_last_lr()[1] end)
      for i = 1, 4 do
        optimizer:step()
        schedule:step()
        results[i] = { by_group(capture.batch(i, device)), by_schedule(capture.batch(i, device)) }
      end
      return results
    end)
  end)

  on_cuda("finishes a capture as an ordinary call when an optimizer must make its state", function()
    assert.equal(3, capture.compare(function(wrap)
      local model = capture.model(device):to("bfloat16")
      local optimizer = optim.Adam(model:parameters(), { lr = 0.1 })
      local step = wrap(training(function(x) return model(x:bfloat16()):float() end, optimizer))
      for i = 1, 6 do
        model[1]:requires_grad_(i > 1)
        step(capture.batch(i, device))
      end
      return { model:state_dict(), optimizer:state_dict() }
    end))
  end)

  on_cuda("stays right with more shapes than it keeps, and with too little memory for a capture", function()
    local double = lk.capture(function(x) return (x + x):sum() end)
    for _ = 1, 2 do
      for size = 1, 12 do
        for _ = 1, 3 do
          expect.equal(2 * size, double(lk.ones({ size }, { device = device })))
        end
      end
    end
    local fill = lk.capture(function() return lk.ones({ 1 << 16 }, { device = device })[1] end)
    fill()
    collectgarbage()
    lk.empty_cache(device)
    local stats = lk.memory_stats(device)
    lk.set_memory_limit(stats.live + stats.cached + 1000, device)
    local _, message = pcall(fill)
    lk.set_memory_limit(nil, device)
    expect.contains(message, "out of memory on cuda:0")
    expect.equal({ 1, 1 }, { fill():item(), fill():item() })
  end)

  on_cuda("updates more parameters than one launch holds, aligned or not", function()
    local function train(where, wrap)
      local flat, parameters = lk.arange(0, 60 * 41):float():sin():to(where), {}
      for i = 1, 60 do
        parameters[i] = nn.Parameter(flat:narrow(1, 41 * i - 40, 20 + i % 21))
      end
      local optimizer = optim.AdamW(parameters, { lr = 0.1 })
      local step = wrap(function()
        lk.cat(parameters, 1):square():sum():backward()
        optimizer:step()
        optimizer:zero_grad()
      end)
      for _ = 1, 4 do
        step()
      end
      return flat
    end
    expect.close(train("cpu", lk.capture), train(device, lk.capture), 1e-5)
  end)

  on_cuda("names the line of what no replay could repeat, and leaves the device usable", function()
    local x, on_cpu, total = lk.ones({ 2 }, { device = device }), lk.ones({ 2 }), lk.ones({ 2 }, { device = device })
    local parameter = nn.Parameter(x:clone())
    local optimizer, derived = optim.SGD({ parameter }), parameter * 2
    optimizer:step()
    for fragment, misdeed in pairs({
      ["item: a captured function cannot read a tensor on the host"] = function() x:sum():item() end,
      ["cannot read a tensor on the host"] = function() return x[x:gt(0)] end,
      ["synchronize: a captured function cannot wait for the GPU"] = function() lk.synchronize() end,
      ["cannot use a CPU tensor from outside it"] = function() on_cpu:to(device) end,
      ["cannot use a tensor whose history began outside it"] = function() derived:sum() end,
      ["cannot draw random numbers on the CPU"] = function() lk.rand({ 2 }) end,
      ["cannot use math.random"] = function() math.random() end,
      ["cannot seed the generator"] = function() lk.manual_seed(1) end,
      ["cannot replace total, which it also reads"] = function() total = total + x end,
      ["cannot set an optimizer's lr"] = function() optimizer.param_groups[1].lr = 0.5 end,
    }) do
      local count = lk.zeros({}, { device = device })
      local captured = lk.capture(function()
        count:add_(1)
        misdeed()
      end)
      captured()
      expect.raises(function() captured() end, "capture_spec.lua:", fragment)
      expect.equal(2, count) -- what came before the error was done, as in any call
    end
    assert.equal(0.5, rawget(optimizer.param_groups[1], "lr"))
  end)

  on_cuda("raises what an ordinary call would, once it has been captured", function()
    local model = capture.model(device)
    local optimizer = optim.SGD(model:parameters())
    local step, x, y = lk.capture(training(model, optimizer)), capture.batch(1, device)
    for _ = 1, 3 do
      step(x, y)
    end
    local stale = model(x:clone():requires_grad_()):sum()
    expect.raises(function() step(x, y):backward() end, "the result of a captured function has no history")
    expect.raises(function() stale:backward() end, "modified in place")
    step(x, y + 5)
    expect.raises(lk.synchronize, "an earlier cross_entropy")
    optimizer.param_groups[1].lr = -1
    expect.raises(function() step(x, y) end, "SGD: lr must be")
    optimizer.param_groups[1].lr = 1
    model[1].bias:free()
    expect.raises(function() step(x, y) end, "the tensor has been freed")
  end)

  on_cuda("keeps a graph's memory from other tensors, and gives it back", function()
    local function held()
      collectgarbage()
      collectgarbage()
      lk.empty_cache(device)
      local stats = lk.memory_stats(device)
      return stats.live + stats.cached
    end
    local before = held()
    do
      local x = lk.ones({ 100 }, { device = device })
      local captured = lk.capture(function(given)
        return ((given + 1) * 2):sum()
      end)
      captured(x)
      captured(x)
      collectgarbage()
      local others = { x * 7, x * 7, x * 7, x * 7 }
      expect.equal(400, captured(x))
      expect.equal(2800, lk.cat(others, 1):sum())
    end
    assert.equal(before, held())
  end)

  on_cuda("replays no call that moves a wrapper's gradients to new buckets", function()
    assert.equal(6, capture.compare(function(wrap)
      local ddp, results = nn.DDP(capture.model(device)), {}
      local x, y = capture.batch(1, device)
      F.cross_entropy(ddp(x), y):backward()
      local rearrange = wrap(function()
        ddp:set_layout({ "3.bias" })
        return x * 2
      end)
      for i = 1, 6 do
        rearrange()
        local others = { x * 7, x * 7, x * 7, x * 7 } -- these take the memory of the old buckets
        results[i] = { ddp.module[1].weight.grad:clone(), others }
      end
      return results
    end))
  end)

  on_simulator("refuses a second GPU #simulator", function()
    local x = lk.ones({}, { device = device })
    expect.raises(lk.capture(function() x:to("cuda:1") end), "must keep to one GPU, but this used cuda:0 and cuda:1")
  end)
end)
