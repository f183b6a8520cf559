-- Two test hosts: network namespaces that reach each other and nothing else. Making them needs root.
local process = require("support.process")

local network = {}

network.ADDRESSES = { "10.77.0.1", "10.77.0.2" }

--- `local hosts <close> = network.open()`. It is nil where namespaces cannot be made.
function network.open()
  local stem = ("lockstep-%s-"):format(process.read_file("/proc/self/stat"):match("^%d+"))
  local hosts = { names = { stem .. 1, stem .. 2 } }
  local function remove()
    for _, name in ipairs(hosts.names) do
      process.run({ "sh", "-c", 'ip netns pids "$0" | xargs -r kill -KILL; ip netns delete "$0"', name })
    end
  end
  local lines = { "set -e", 'ip netns add "$0"', 'ip netns add "$1"',
    'ip link add wire netns "$0" type veth peer name wire netns "$1"' }
  for index, address in ipairs(network.ADDRESSES) do
    for _, command in ipairs({ "address add " .. address .. "/24 dev wire", "link set wire up", "link set lo up" }) do
      lines[#lines + 1] = ('ip -n "$%d" %s'):format(index - 1, command)
    end
  end
  if process.run({ "sh", "-c", table.concat(lines, "\n"), table.unpack(hosts.names) }).status ~= 0 then
    return remove()
  end

  --- Makes a list of words run on host 1 or 2.
  function hosts.place(words, index)
    table.move(words, 1, #words, 5)
    return table.move({ "ip", "netns", "exec", hosts.names[index] }, 1, 4, 1, words)
  end

  return setmetatable(hosts, { __close = remove })
end

return network
