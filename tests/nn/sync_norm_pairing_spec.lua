-- SyncBatchNorm layers that meet the wrong partner, and the state of a group after a mismatch in backward.
local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local nn, dist = lk.nn, lk.dist

local function towers(device)
  local Net = nn.Module:extend("Net")
  function Net:init() self.image, self.sound = nn.SyncBatchNorm(1), nn.SyncBatchNorm(1) end

  function Net:forward(x, ...)
    for _, name in ipairs({ ... }) do
      x = self[name](x)
    end
    return x
  end

  return Net():to(device)
end

local function rows(rank, device)
  return (lk.tensor({ { 1 }, { 3 } }) * 10 ^ rank):to(device)
end

describe("SyncBatchNorm layers of one width #device", function()
  it("are a mismatch that names both, in a wrapper, in a model and alone", function()
    job.on_ranks(2, function(rank, _, device)
      local x, name = rows(rank, device), rank == 0 and "image" or "sound"
      local function mismatches(run, first, second)
        local message = select(2, pcall(run))
        expect.contains(message, "mismatch", "an empty batch")
        assert.matches("\n  rank 0: [^\n]* for SyncBatchNorm " .. first, message)
        assert.matches("\n  rank 1: [^\n]* for SyncBatchNorm " .. second, message)
      end
      local model = towers(device)
      mismatches(function() model(x, name) end, "image", "sound")
      assert.same({ 0, 0 }, { model.image.running_mean:item(), model.sound.running_mean:item() })
      local loose = { nn.SyncBatchNorm(1):to(device), nn.SyncBatchNorm(1):to(device) }
      mismatches(function() loose[rank + 1](x) end, "#3", "#4")
      local ddp, twin = nn.DDP(model, { find_unused_parameters = true }), nn.DDP(towers(device))
      mismatches(function() ddp(x, name) end, "image", "sound")
      mismatches(function() (rank == 0 and ddp or twin)(x, "image") end, "image at", "image in DDP wrapper 2")
      local long, stem = nn.Module:extend("Long")(), ("block"):rep(30)
      long["a" .. stem], long["b" .. stem] = nn.SyncBatchNorm(1):to(device), nn.SyncBatchNorm(1):to(device)
      nn.DDP(long)
      mismatches(function() long[(rank == 0 and "a" or "b") .. stem](x) end, "", "")
    end)
  end)

  it("each see only their own rows when the other rank gives them an empty batch", function()
    job.on_ranks(2, function(rank, _, device)
      local model, x = towers(device), rows(rank, device)
      local ddp = nn.DDP(model, { find_unused_parameters = true })
      local images = ddp(x:narrow(1, 1, rank == 0 and 2 or 0), "image")
      local sounds = ddp(x:narrow(1, 1, rank == 1 and 2 or 0), "sound")
      lk.cat({ images, sounds }):square():mean():backward()
      assert.near(0.2, model.image.running_mean:item(), 1e-6)
      assert.near(2, model.sound.running_mean:item(), 1e-6)
    end)
  end)

  it("pair up although one rank has built copies of its own, or calls the layer directly", function()
    job.on_ranks(2, function(rank, _, device)
      local for_evaluation = rank == 0 and towers(device):eval()
      local _ = rank == 0 and towers(device) and nil
      local model = towers(device)
      model(rows(rank, device), "image")
      local spare = rank == 0 and towers(device)
      local wrapped = nn.DDP(towers(device))
      local _ <close> = lk.no_grad()
      local _ = rank == 0 and wrapped(rows(rank, device), "image") or wrapped.module.image(rows(rank, device))
      for _, layer in ipairs({ model.image, wrapped.module.image }) do
        assert.near(1.1, layer.running_mean:item(), 1e-6)
      end
      return for_evaluation, spare
    end)
  end)
end)

describe("after a caught mismatch in backward", function()
  it("the report has each layer on its own rank's line, and the next step is that of one process #device", function()
    job.on_ranks(2, function(rank, _, device)
      for _, find_unused in ipairs({ true, false }) do
        local ddp = nn.DDP(towers(device),
          { find_unused_parameters = find_unused, bucket_cap_mb = 0, average = find_unused and "items" or "ranks" })
        local message = select(2, pcall(function()
          ddp(rows(rank, device), "image", rank == 0 and "sound" or nil):square():mean():backward()
        end))
        assert.matches("\n  rank 0: [^\n]*SyncBatchNorm sound", message)
        assert.is_nil(message:find("\n  rank 1: [^\n]*SyncBatchNorm"), message)
        assert.equal(3, dist.all_reduce(lk.tensor(rank + 1):to(device)):item())
        ddp:zero_grad()
        ddp(rows(rank, device), "image", "sound"):mean():backward()
        assert.near(1, ddp.module.sound.bias.grad:item(), 1e-6)
      end
    end)
  end)

  it("the next collective works, however many buckets and wrappers were under way", function()
    job.on_ranks(3, function(rank)
      local function wrapped()
        return nn.DDP(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), { bucket_cap_mb = 0 })
      end
      local first, second = wrapped(), wrapped()
      local function backward() second(first(lk.full({ 1, 2 }, rank))):sum():backward() end
      for _ = 1, 3 do
        backward()
        expect.raises(rank == 1 and dist.barrier or backward, "mismatch")
        assert.equal(3, dist.all_reduce(lk.tensor(rank)):item())
        expect.raises(rank == 1 and dist.barrier or function() first:sync() end, "mismatch")
        assert.equal(3, dist.all_reduce(lk.tensor(rank)):item())
      end
    end)
  end)
end)
