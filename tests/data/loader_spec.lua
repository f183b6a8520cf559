local expect = require("support.expect")
local job = require("support.job")
local lk = require("lockstep")
local Loader, dist = lk.data.Loader, lk.dist

local function epoch_of(loader)
  local batches = {}
  for ids in loader:epoch() do
    batches[#batches + 1] = ids:tolist()
  end
  return batches
end

describe("a Loader", function()
  it("cuts its tensors alike, into copies", function()
    local x = lk.arange(0, 10):reshape({ 5, 2 })
    local loader = Loader({ x, lk.arange(0, 5) }, { batch_size = 2, shuffle = true })
    for rows, ids in loader:epoch() do
      expect.equal(ids * 2, rows[{ {}, 1 }])
      rows:zero_()
    end
    assert.same({ 3, 45 }, { #loader, x:sum():item() })
    assert.same({ { 0, 1 }, { 2, 3 } }, epoch_of(Loader(lk.arange(0, 5), { batch_size = 2, drop_last = true })))
  end)

  it("reshuffles each epoch, by its seed alone", function()
    local function make(seed)
      return Loader(lk.arange(0, 50), { batch_size = 50, shuffle = true, seed = seed })
    end
    local loader = make(1)
    local first, second = epoch_of(loader)[1], epoch_of(loader)[1]
    lk.manual_seed(123)
    assert.same(first, epoch_of(make(1))[1])
    assert.are_not.same(first, second)
    assert.are_not.same(second, epoch_of(make(2))[1])
    table.sort(first)
    expect.equal(lk.arange(0, 50), first)
  end)

  it("gives W ranks with batch B the batches of one with W * B, as evenly as can be", function()
    job.on_ranks(3, function(rank)
      local alone = { dist.new_group({ 0 }), dist.new_group({ 1 }), dist.new_group({ 2 }) }
      for _, rows in ipairs({ 12, 13, 17, 2 }) do
        local ids = lk.arange(0, rows)
        local shared = lk.data.Loader(ids, { batch_size = 2, shuffle = true })
        local whole = lk.data.Loader(ids, { batch_size = 6, shuffle = true, group = alone[rank + 1] })
        for _ = 1, 2 do
          local batches = {}
          for own in shared:epoch() do
            local joined, sizes = dist.all_gather(own, { return_sizes = true })
            batches[#batches + 1] = joined:tolist()
            assert.is_true(sizes[1] >= sizes[2] and sizes[2] >= sizes[3] and sizes[1] - sizes[3] <= 1)
          end
          assert.same(epoch_of(whole), batches)
        end
      end
    end)
  end)

  it("resumes within an epoch, or after one", function()
    local function make()
      return Loader(lk.arange(0, 7), { batch_size = 2, shuffle = true, seed = 5 })
    end
    local reference, interrupted, resumed = make(), make(), make()
    local first, second = epoch_of(reference), epoch_of(reference)
    interrupted:epoch()()
    resumed:load_state_dict(interrupted:state_dict())
    assert.same({ table.unpack(first, 2) }, epoch_of(resumed))
    interrupted:load_state_dict(resumed:state_dict())
    assert.same(second, epoch_of(interrupted))
  end)

  it("resumes with the next epoch once a loop has been left, and with the same one after an error", function()
    local function make()
      return Loader(lk.arange(0, 8), { batch_size = 2, shuffle = true })
    end
    local reference, left, failed, resumed, inside = make(), make(), make(), make(), nil
    local first, second = epoch_of(reference), epoch_of(reference)
    for ids in left:epoch() do
      inside = left:state_dict()
      if ids[1]:item() == first[2][1] then break end
    end
    resumed:load_state_dict(left:state_dict())
    assert.same({ second, second }, { epoch_of(resumed), epoch_of(left) })
    resumed:load_state_dict(inside)
    assert.same({ first[3], first[4] }, epoch_of(resumed))

    assert.is_false(pcall(function()
      for _ in failed:epoch() do error("interrupted") end
    end))
    resumed:load_state_dict(failed:state_dict())
    assert.same({ table.unpack(first, 2) }, epoch_of(resumed))

    for ids in resumed:epoch() do -- a loop that goes back to a checkpoint
      resumed:load_state_dict(inside)
      if ids then break end
    end
    assert.same({ first[3], first[4] }, epoch_of(resumed))
  end)

  it("checks what it is given", function()
    expect.raises(function() Loader({ lk.ones({ 3 }), lk.ones({ 4 }) }) end, "tensor 2 has 4 rows", "has 3")
    expect.raises(function() Loader({}) end, "must be a tensor")
    expect.raises(function() Loader(lk.ones({ 3 }), { batch_size = 0 }) end, "batch_size", "positive")
    expect.raises(function() Loader(lk.ones({ 3 }), { batchsize = 1 }) end, "did you mean 'batch_size'")
    expect.raises(function() Loader(lk.ones({ 3 })):load_state_dict({ epoch = 1, position = 4 }) end, "3 rows")
  end)
end)
