-- Uses each module that calls C, checks what it gets, and prints the declarations that were used.
-- The test passes the mount, the time, a pod, and two descriptors that lead to it.
local mount, monotonic_ms, pod = arg[1], tonumber(arg[2]), arg[3]
local real = require("ffi")
real.cdef("int fork(void); int waitpid(int, int *, int); int getpid(void); int usleep(unsigned);")

local ffi = dofile("tests/ffi/guarded.lua")
local decoded, values = 0, {}
local dict = { get = function(_, key) return values[key] end }
function dict.safe_set(_, key, value)
  values[key] = value
  return true
end
dict.safe_add = dict.safe_set
_G.ngx = {
  config = { subsystem = "http" }, shared = { endpointsync_http = dict }, crc32_long = string.byte,
  get_phase = function() return "init" end, sleep = function() end,
  worker = { exiting = function() return false end },
}
package.loaded.ffi = ffi
package.loaded["cjson.safe"] = {
  decode = function()
    decoded = decoded + 1
    return {}
  end,
}
table.insert(package.loaders, 1, function(name)
  return loadfile(mount .. "/" .. name:gsub("^cjson%.", ""):gsub("%.", "/") .. ".lua")
end)

local function ours(name)
  return require("cjson.endpointsync." .. name)
end

ours("shared.platform").check()

local clock = ours("shared.clock")
local began = clock.ms()
assert(math.abs(began - monotonic_ms) < 60000, "the clock is not the monotonic one")
real.C.usleep(250000)
assert(clock.ms() - began >= 200 and clock.ms() - began < 60000, "the clock does not advance")

local memory, store = ours("shared.memory"), ours("shared.store")
memory.open(dict)
local child = real.C.fork()
if child == 0 then
  memory.commit(clock.ms() + 60000)
  memory.set_in_flight(memory.register_worker(-1, real.C.getpid()), 1) -- the memory's last bytes
  os.exit(0)
end
assert(real.C.waitpid(child, nil, 0) == child)
assert(memory.has_lease(), "the memory is not shared")
assert(store.is_alive(real.C.getpid()) and memory.clear_dead_workers(store.is_alive))

local files = ours("shared.files")
package.loaded["cjson.endpointsync.shared.files"] = nil
local other_worker = ours("shared.files")
local function yes() return true end
assert(files.locked(function() return other_worker.locked(yes) == nil end), "the lock was shared")
assert(other_worker.locked(yes), "the lock stays taken")

local age = os.time() - files.written_at(files.path("token"))
assert(age > -2 and age < 3600 and files.written_at(files.path("absent")) == 0, "statx has failed")

local addresses = ours("control.addresses")
assert(addresses.count_peers("[fd00::1]:80") == 1 and not addresses.count_peers("[fe80::1]:80"))

local incremental_decode = ours("ingress_lua.incremental_decode")
for _, post in ipairs({ { 1, 1 }, { 1, 1 }, { 2, 2 } }) do
  local text = ('[{"name":"a","port":%d}]'):format(post[1])
  assert(incremental_decode.decode(text, yes) and decoded == post[2])
end

local sidecar_socket = ours("observe.sidecar_socket")
assert(sidecar_socket.connect() and sidecar_socket.send("a suspect"))

local reset_connections = ours("pick.reset_connections")
reset_connections.follow()
assert(reset_connections.announce(pod))
if ffi.arch ~= "x64" then -- qemu does not pass SO_PEERNAME on, so this gives the kernel's answer
  local getsockopt, PEER_NAME = ffi.C.endpointsync_getsockopt, 28
  function ffi.C.endpointsync_getsockopt(fd, level, name, into, size)
    if name == PEER_NAME and (fd == tonumber(arg[4]) or fd == tonumber(arg[5])) then
      ffi.copy(into, "\2\0" .. next(store.dead_pods(1, 1)))
      return 0
    end
    return getsockopt(fd, level, name, into, size)
  end
end
reset_connections.follow()

for name in pairs(ffi.called) do
  print(name)
end
