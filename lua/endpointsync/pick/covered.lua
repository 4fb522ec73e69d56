-- The pods that a covered request may use: the backend's list as it was at the change that covers
-- the request, and whatever the controller lists. This file is pure. pods.py has the formats.
local peers = require("cjson.endpointsync.pick.peers")

local NO_RECORD = {}

local _M = {}

-- From an entry: when each of its peers was `born`, and its `removed` pods in order and by peer.
-- `versions` has those of all these times that can decide something, the newest first.
function _M.history(entry, is_listed)
  local born, removed, versions, births = {}, {}, {}, peers.list(entry.births)
  for i, peer in ipairs(peers.list(entry.peers)) do
    born[peer] = tonumber((births[i] or ""):match("^%d+")) or math.huge
    if not is_listed[peer] then
      versions[born[peer]] = true
    end
  end
  for peer, standing, left, birth in (entry.removed or ""):gmatch("([^ ,]+),(%a+),(%d+),(%d+)") do
    local pod = { peer = peer, standing = standing, left = tonumber(left), born = tonumber(birth) }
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

-- A number that is the same for all cutoffs that give the same pods.
function _M.key(history, born_before, left_from)
  local versions = history.versions
  return count_from(versions, born_before) * (#versions + 1) + count_from(versions, left_from)
end

local function addresses_of(list)
  local found = {}
  for _, peer in ipairs(list) do
    found[peers.split(peer)] = true
  end
  return found
end

-- Whether a pod that the controller does not list had come in before the change, and still serves.
function _M.served_before(pod, born_before)
  return pod and pod.standing == "serving" and pod.born > 0 and pod.born < born_before
end

-- Returns the pods in full use, and those that are only the last resort.
function _M.pods(entry, history, listed, born_before, left_from)
  local ours, is_listed = peers.list(entry.peers), peers.set(listed)
  local full, spare, gone = {}, {}, {}
  for _, peer in ipairs(ours) do
    if is_listed[peer] or history.born[peer] < born_before or born_before == math.huge then
      full[#full + 1] = peer
    end
  end

  -- A pod that has left our list since the change stays in use, as it does in stock. One that the
  -- controller lists on another port has moved there.
  local is_listed_address = addresses_of(listed)
  for _, pod in ipairs(history.removed) do
    if _M.served_before(pod, born_before) and pod.left >= left_from
      and not is_listed_address[peers.split(pod.peer)] then
      full[#full + 1] = pod.peer
    end
  end

  -- The entry has no record of a listed pod if this worker has another post than the sidecar. We
  -- then do not know who has that address, unless the slices have it.
  local is_ready_address, is_used_address = addresses_of(ours), addresses_of(full)
  local is_last_resort = peers.set(peers.list(entry.last_resort))
  for _, peer in ipairs(listed) do
    local pod, address = history.removed[peer] or NO_RECORD, peers.split(peer)
    if not (history.born[peer] or pod.standing == "taken") then
      local in_slices = pod.standing == "serving" or pod.standing == "stopped"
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
    if (history.removed[peer] or NO_RECORD).standing ~= "stopped" then
      return full, spare
    end
  end
  -- None of them serves any more, so stock's other pods are at least as good.
  for _, peer in ipairs(spare) do
    full[#full + 1] = peer
  end
  return full, {}
end

-- Of the pods that a covered request would use, those that the controller lists and that still
-- serve although they are terminating. They stand in for early pods on trial.
function _M.stand_ins(entry, history, listed, left_from)
  local found, is_listed = {}, peers.set(listed)
  for _, peer in ipairs((_M.pods(entry, history, listed, 0, left_from))) do
    if is_listed[peer] and (history.removed[peer] or NO_RECORD).standing == "serving" then
      found[#found + 1] = peer
    end
  end
  return found
end

return _M
