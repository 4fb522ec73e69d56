-- A block of memory that all nginx workers share and read without a lock. Each read of a shared
-- dict takes one lock for all workers, which is too costly for every request. So a request looks
-- here first, to learn whether anything in a dict concerns it.
--
-- Backends and pods are hashed by name into *slots*. If two share a slot, each only causes the
-- other a needless check. The fields are:
--   deadline          when the *lease* ends: the time for which nginx trusts the sidecar's
--                     addresses
--   versions          a counter for each slot, which grows when an *entry* in that slot changes.
--                     An entry is the sidecar's record of one backend's addresses in the dict.
--   resets            grows when any entry may have changed
--   writes            grows with each of those two
--   writing           set while a worker changes the dict, and still set if it has died doing so
--   has_removed_pods  the sidecar has named a removed pod of this backend, in shadow mode
--   failed_at         the second in which a request last failed at a pod of this backend
--   suspected_at      the second in which this pod was last reported as possibly dead
--   posted_at         when each recent *post* came: an update of the backends from the ingress
--                     controller
--   dead_pods         how many dead pods the sidecar has told the workers to stop waiting for
--   in_flight_resets  grows when the counts of requests in flight must be rebuilt
--   workers           how many requests each worker has added to those counts
local clock = require("cjson.endpointsync.shared.clock")
local ffi = require("ffi")

local SLOTS = 65536
local POSTS = 256 -- the times of this many posts are kept
local MOST_WORKERS = 1024 -- including old workers that are shutting down
local SUSPICION_SECONDS = 3
local FAILURE_SECONDS = 300 -- how long a failure counts as recent; failures.py must agree

ffi.cdef([[
typedef struct {
  volatile double deadline;
  volatile uint32_t resets, writes, writing;
  volatile uint32_t versions[$];
  volatile uint8_t has_removed_pods[$];
  volatile uint32_t failed_at[$];
  volatile uint32_t suspected_at[$];
  volatile double posted_at[$];
  volatile uint32_t dead_pods, in_flight_resets;
  struct { volatile int32_t pid, in_flight; } workers[$];
} endpointsync_memory;
intptr_t endpointsync_mmap(void *at, size_t size, int access, int flags, int fd, int64_t offset)
  asm("mmap");
]], SLOTS, SLOTS, SLOTS, SLOTS, POSTS, MOST_WORKERS)

local READ_WRITE, SHARED_ANONYMOUS = 1 + 2, 0x01 + 0x20
-- A version with another size gets its own.
local KEY = "memory of " .. ffi.sizeof("endpointsync_memory")

local memory

local _M = {}

local function map()
  assert(ngx.get_phase() == "init",
    "unknown ingress-nginx: it does not load its balancer in the master")
  local size = ffi.sizeof("endpointsync_memory")
  local address = ffi.C.endpointsync_mmap(nil, size, READ_WRITE, SHARED_ANONYMOUS, -1, 0)
  assert(address ~= -1, "no memory for the workers to share")
  return tonumber(ffi.cast("uintptr_t", address))
end

-- The master process maps the memory, and its workers inherit it. Its address is kept in the dict,
-- so the two survive a reload together, and a new dict gets new memory.
function _M.open(dict)
  if not dict:get(KEY) then
    assert(dict:safe_add(KEY, map()))
  end
  memory = ffi.cast("endpointsync_memory *", (dict:get(KEY)))
end

function _M.slot(name)
  return ngx.crc32_long(name) % SLOTS
end

function _M.has_lease()
  return clock.ms() < memory.deadline
end

-- Returns a number that changes whenever an entry in this slot may have, or false without a lease.
function _M.version(slot)
  return clock.ms() < memory.deadline and memory.resets + memory.versions[slot]
end

-- To change the dict, take the lock that all workers share and call `begin`. Then call `changed`
-- after each write, and `commit` at the end.
function _M.begin()
  if memory.writing ~= 0 then
    _M.changed_all() -- the last writer has died, perhaps between a write and `changed`
  end
  memory.writing = 1
end

function _M.changed(name)
  local slot = _M.slot(name)
  memory.versions[slot] = memory.versions[slot] + 1
  memory.writes = memory.writes + 1
end

function _M.changed_all()
  memory.resets = memory.resets + 1
  memory.writes = memory.writes + 1
end

function _M.writes()
  return memory.writes
end

function _M.commit(deadline)
  memory.deadline = deadline
  memory.writing = 0
end

function _M.set_posted_at(post, at)
  memory.posted_at[post % POSTS] = at
end

-- Returns when the post with this number came, or 0 if that is too many posts ago.
function _M.posted_at(post, latest)
  return latest - post < POSTS and memory.posted_at[post % POSTS] or 0
end

function _M.note_failure(slot)
  memory.failed_at[slot] = clock.ms() / 1000 + 1
end

function _M.has_failed(slot)
  local at = memory.failed_at[slot]
  return at ~= 0 and clock.ms() / 1000 < at + FAILURE_SECONDS
end

function _M.note_suspect(slot)
  memory.suspected_at[slot] = clock.ms() / 1000 + 1
end

function _M.is_suspected(slot)
  return clock.ms() / 1000 < memory.suspected_at[slot] + SUSPICION_SECONDS
end

function _M.dead_pods()
  return memory.dead_pods
end

function _M.set_dead_pods(count)
  memory.dead_pods = count
end

function _M.in_flight_resets()
  return memory.in_flight_resets
end

function _M.reset_in_flight()
  memory.in_flight_resets = memory.in_flight_resets + 1
end

-- Gives a worker its element of `workers`, and returns the index.
function _M.register_worker(number, pid)
  memory.workers[number % MOST_WORKERS].pid = pid
  return number % MOST_WORKERS
end

function _M.set_in_flight(index, count)
  memory.workers[index].in_flight = count
end

-- Clears the counts of the workers that have died. Returns whether any had requests in flight.
function _M.clear_dead_workers(is_alive)
  local has_lost = false
  for index = 0, MOST_WORKERS - 1 do
    local worker = memory.workers[index]
    if worker.in_flight > 0 and not is_alive(worker.pid) then
      worker.in_flight, has_lost = 0, true
    end
  end
  return has_lost
end

function _M.note_removed_pod(slot)
  memory.has_removed_pods[slot] = 1
end

function _M.has_removed_pods(slot)
  return memory.has_removed_pods[slot] ~= 0
end

function _M.clear_has_removed_pods()
  ffi.fill(ffi.cast("void *", memory.has_removed_pods), SLOTS)
end

return _M
