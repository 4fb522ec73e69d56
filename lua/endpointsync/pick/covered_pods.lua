-- Computes the pods for a *covered* request: one that can be affected by a change of an Ingress or
-- a Service which this worker has yet to load. Such a request must not reach a pod that is newer
-- than the change, unless the ingress controller *lists* that pod. So it gets the backend's pods as
-- they were at the change, and those that the controller lists. This file has no state.
--
-- The sidecar's *entry* for the backend has its ready *peers* ("address:port"), the resource
-- version at which each was *born* (became ready), and the *removed* pods, each with the version at
-- which it `left` and its `status`:
--   serving  the slices have it as terminating but serving, or on another port
--   stopped  the slices have it as not serving
--   kept     it was ready when it vanished from the slices. Kubernetes rebuilds the slices of a
--            changed Service while its pods go on serving, so the sidecar keeps it in the peers.
--   gone     it has left the slices
--   taken    another pod has its address, so it must never be used
-- A removed pod's `born` is 0 if it may be used only while the controller lists it. The entry's
-- `last_resort` has the addresses of the pods that are still in the slices, but not ready.
--
-- A pod is *in full use* if it gets its normal share of the requests. A *spare* pod is only for a
-- request that has no other pod left.
--
-- The change is given as two resource versions, the *cutoffs*. An unlisted pod counts only if it
-- was born before `born_before`. A removed pod stays in full use only if it left at `left_from` or
-- later. A cutoff of infinity excludes nothing. The two differ only for a canary's primary backend,
-- after the canary's weight has changed: the primary keeps its removed pods, but may use new ones
-- too.
local peers = require("cjson.endpointsync.pick.peers")

local NO_RECORD = {}

local _M = {}

-- Parses an entry into `born`, by peer, and `removed`, both as an array and by peer. `versions` has
-- each resource version at which a cutoff can change the result, the newest first.
function _M.records(entry, is_listed)
  local born, removed, versions, births = {}, {}, {}, peers.list(entry.births)
  for i, peer in ipairs(peers.list(entry.peers)) do
    born[peer] = tonumber((births[i] or ""):match("^%d+")) or math.huge
    if not is_listed[peer] then
      versions[born[peer]] = true
    end
  end
  for peer, status, left, birth in (entry.removed or ""):gmatch("([^ ,]+),(%a+),(%d+),(%d+)") do
    local pod = { peer = peer, status = status, left = tonumber(left), born = tonumber(birth) }
    removed[#removed + 1], removed[peer] = pod, pod
    versions[pod.left], versions[pod.born] = true, true
  end
  local sorted = {}
  for version in pairs(versions) do
    sorted[#sorted + 1] = version
  end
  table.sort(sorted, function(one, other) return one > other end)
  return { born = born, removed = removed, versions = sorted }
end

local function count_from(versions, cutoff)
  local count = 0
  while count < #versions and versions[count + 1] >= cutoff do
    count = count + 1
  end
  return count
end

-- Returns a cache key: cutoffs that have the same key give the same pods.
function _M.key(records, born_before, left_from)
  local versions = records.versions
  return count_from(versions, born_before) * (#versions + 1) + count_from(versions, left_from)
end

local function addresses_of(list)
  local found = {}
  for _, peer in ipairs(list) do
    found[peers.split(peer)] = true
  end
  return found
end

local function status_of(records, peer)
  return (records.removed[peer] or NO_RECORD).status
end

-- Whether a removed pod had become ready before the change, and still serves.
function _M.served_before(pod, born_before)
  return pod and pod.status == "serving" and pod.born > 0 and pod.born < born_before
end

-- Returns the pods in full use, and the spare ones.
function _M.pods(entry, records, listed, born_before, left_from)
  local ours, is_listed = peers.list(entry.peers), peers.set(listed)
  local full, spare, gone = {}, {}, {}
  for _, peer in ipairs(ours) do
    if is_listed[peer] or records.born[peer] < born_before or born_before == math.huge then
      full[#full + 1] = peer
    end
  end

  -- A pod that has left the entry's peers since the change stays in use, as it would without
  -- endpointsync. But if the controller lists its address, the loop after this one decides, since
  -- the pod may be listed on another port.
  local is_listed_address = addresses_of(listed)
  for _, pod in ipairs(records.removed) do
    if _M.served_before(pod, born_before) and pod.left >= left_from
      and not is_listed_address[peers.split(pod.peer)] then
      full[#full + 1] = pod.peer
    end
  end

  -- Now the pods that only the controller lists. Most are among the removed pods. One that is gone
  -- from the slices is used only if there is nothing else at all. The entry has no record of a pod
  -- if this worker and the sidecar have read different updates from the controller. Another pod may
  -- have that address by now, so it counts only if it is in the entry's `last_resort`.
  local is_ready_address, is_used_address = addresses_of(ours), addresses_of(full)
  local is_last_resort = peers.set(peers.list(entry.last_resort))
  for _, peer in ipairs(listed) do
    local pod, address = records.removed[peer] or NO_RECORD, peers.split(peer)
    if not (records.born[peer] or pod.status == "taken") then
      local in_slices = pod.status == "serving" or pod.status == "stopped"
      local has_moved_port = is_ready_address[address] and not is_used_address[address]
      if has_moved_port or in_slices and pod.left >= left_from then
        full[#full + 1] = peer
      elseif in_slices or pod == NO_RECORD and is_last_resort[address] then
        spare[#spare + 1] = peer
      elseif pod ~= NO_RECORD then
        gone[#gone + 1] = peer
      end
    end
  end
  if #full == 0 then
    return full, #spare > 0 and spare or gone
  end
  for _, peer in ipairs(full) do
    if status_of(records, peer) ~= "stopped" and status_of(records, peer) ~= "kept" then
      return full, spare
    end
  end
  -- No slice shows that any of the pods in full use still serves. So the spare pods that do, the
  -- terminating ones, move into full use too.
  local stopped = {}
  for _, peer in ipairs(spare) do
    table.insert(status_of(records, peer) == "stopped" and stopped or full, peer)
  end
  return full, stopped
end

-- Of the pods that a covered request would use, returns those that the controller lists and that
-- still serve although they are terminating. They take the requests that a new pod cannot have
-- while it is on trial (trial.lua).
function _M.stand_ins(entry, records, listed, left_from)
  local found, is_listed = {}, peers.set(listed)
  for _, peer in ipairs((_M.pods(entry, records, listed, 0, left_from))) do
    if is_listed[peer] and status_of(records, peer) == "serving" then
      found[#found + 1] = peer
    end
  end
  return found
end

return _M
