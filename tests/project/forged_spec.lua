-- A rank that has the token, but sends what no rank would. It is a C module, built here against the runtime's headers.
local crowd = require("hosts.crowd")
local expect = require("support.expect")
local process = require("support.process")

local FORGERIES = {
  "post.call.shape.ndim = 1000",
  "post.call.shape = (lk_shape){2, {INT64_MAX, 8}}",
  "post.call.kind = 99",
  "post.call.dtype = -7",
  "flaw_in_seal = 1",
  "post.sequence = 1 << 30",
  "post.channel.channel = 1 << 30",
  "bytes.length = 3",
  "type = 77",
  "type = LK_NOTE, bytes = LK_BYTES_OF(note), note.note.length = -1",
  "type = LK_DROPOUT",
  "bytes = LK_BYTES_OF(oversized)",
}

local SOURCE = [[
#include "rendezvous/bridge.h"
#include <stdlib.h>
static lk_note_update note;
static char oversized[LK_MAX_UPDATE_BYTES + 1];
int forge(void *lua) {
  lk_post_update post = {.sequence = 1, .call = {.kind = LK_BARRIER, .device_type = -1}};
  lk_bytes bytes = LK_BYTES_OF(post);
  int type = LK_POST, flaw_in_seal = 0;
  switch (atoi(getenv("FORGERY"))) { CASES }
  if (post.call.shape.ndim <= LK_MAX_DIMS) post.seal = lk_post_seal(&post.call) + flaw_in_seal;
  lk_bridge_send(&(lk_board){.ranks = (int[]){0, 1}, .size = 2, .index = 1}, type, bytes);
  return 0;
}
]]

describe("a damaged message from another host", function()
  it("ends the job by naming its sender", function()
    if not crowd.has_gloo then
      return pending("Lockstep was built without Gloo")
    end
    local folder <close> = process.folder()
    local cases, module = {}, folder.path .. "/forge.so"
    for index, forgery in ipairs(FORGERIES) do
      cases[index] = ("case %d: %s; break;"):format(index, forgery)
    end
    crowd.succeed({ process.run({ "cc", "-shared", "-fPIC", "-Icore", "-o", module,
      folder.write("forge.c", (SOURCE:gsub("CASES", table.concat(cases, "\n")))),
      (process.lockstep:gsub("bin/lockstep$", "lib/liblockstep-runtime.so")) }) })
    local function run(forgery)
      return crowd.on_hosts(2, 1, ([[
        dist.barrier()
        if dist.rank() == 1 then assert(package.loadlib(%q, "forge"))() else dist.barrier() print("passed") end
      ]]):format(module), function(member)
        member.env.FORGERY = forgery
      end)
    end
    assert.equal("[0] passed\n", run(0)[1].output) -- the message is good until it is damaged
    for index in ipairs(FORGERIES) do
      local result = run(index)[1]
      assert.equal(1, result.status)
      expect.contains(crowd.last_block(result), "rank 1 failed", "sent a damaged message")
    end
  end)
end)
