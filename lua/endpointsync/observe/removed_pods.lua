-- Knows which pods Kubernetes has removed from the backends in shadow mode. In that mode nginx
-- still uses the ingress controller's addresses, and we only count the requests that go to such
-- pods.
--
-- The sidecar records each removed pod in a shared dict that load balancing never reads. The key
-- "backend address:port" has the time of the removal. The key "backend" alone has the time at which
-- the sidecar stopped following that backend. It would not see a pod come back after that, so
-- earlier records are void from then on.
local cjson = require("cjson.safe")
local memory = require("cjson.endpointsync.shared.memory")

local SHADOW_SECONDS = 10 -- the dict is ignored if the sidecar has sent no message for this long

local dict = ngx.shared.endpointsync_marks -- absent in the stream subsystem

local _M = { in_shadow = false } -- whether any backend is in shadow mode

-- Returns whether the pod had been removed when the present request began.
function _M.was_removed(backend, peer)
  local at = dict:get(backend .. " " .. peer)
  if not at then
    return false
  end
  -- nginx rounds a request's start time down to a millisecond.
  local began, void_at = ngx.req.start_time() + 0.001, dict:get(backend) or 0
  return at <= began and not (at <= void_at and void_at <= began)
end

-- Updates this worker's `in_shadow`. Call it every second.
function _M.follow_sidecar()
  _M.in_shadow = dict and dict:get("shadow") or false
end

-- Applies the sidecar's message: `reset` deletes all records, `removed_pods` sets or deletes some,
-- and `shadow` says whether to use them. Returns true, or nil and what is wrong with the message.
function _M.set(body)
  local message = cjson.decode(body)
  if not (dict and type(message) == "table" and type(message.removed_pods) == "table") then
    return nil, "removed_pods must be an object, and is for HTTP only"
  end
  if message.reset == true then
    dict:flush_all()
    memory.clear_has_removed_pods()
  end
  for key, at in pairs(message.removed_pods) do
    if type(at) ~= "number" then
      dict:delete(key)
    elseif tostring(key):find(" ", 1, true) then
      memory.note_removed_pod(memory.slot(key:match("^[^ ]*")))
      dict:add(key, at)
    else
      dict:set(key, at)
    end
  end
  dict:set("shadow", message.shadow == true, SHADOW_SECONDS)
  return true
end

return _M
