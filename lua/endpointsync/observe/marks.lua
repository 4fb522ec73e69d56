-- Knows which pods Kubernetes has removed from the backends in shadow mode. In that mode nginx
-- still uses the ingress controller's addresses, and we only count the requests that go to such
-- pods.
--
-- The sidecar writes a *mark* for each removed pod to a shared dict that load balancing never
-- reads. The key "backend address:port" has the time of the removal. The key "backend" alone has
-- the time at which the sidecar stopped following that backend. It would not see a pod come back
-- after that, so earlier marks are void from then on.
local cjson = require("cjson.safe")
local page = require("cjson.endpointsync.shared.page")

local SHADOW_SECONDS = 10 -- marks are ignored if the sidecar has sent no message for this long

local marks = ngx.shared.endpointsync_marks -- absent in the stream subsystem

local _M = { in_shadow = false } -- whether any backend is in shadow mode

-- Returns whether the pod had been removed when the present request began.
function _M.was_removed(backend, peer)
  local at = marks:get(backend .. " " .. peer)
  if not at then
    return false
  end
  -- nginx rounds a request's start time down to a millisecond.
  local began, void_at = ngx.req.start_time() + 0.001, marks:get(backend) or 0
  return at <= began and not (at <= void_at and void_at <= began)
end

-- Updates this worker's `in_shadow`. Call it every second.
function _M.follow_sidecar()
  _M.in_shadow = marks and marks:get("shadow") or false
end

-- Applies the sidecar's message: `afresh` deletes all marks, `marks` sets or deletes some, and
-- `shadow` says whether to use them. Returns true, or nil and what is wrong with the message.
function _M.set(body)
  local message = cjson.decode(body)
  if not (marks and type(message) == "table" and type(message.marks) == "table") then
    return nil, "marks must be an object, and are for HTTP only"
  end
  if message.afresh == true then
    marks:flush_all()
    page.unmark_all()
  end
  for key, at in pairs(message.marks) do
    if type(at) ~= "number" then
      marks:delete(key)
    elseif tostring(key):find(" ", 1, true) then
      page.mark(page.slot(key:match("^[^ ]*")))
      marks:add(key, at)
    else
      marks:set(key, at)
    end
  end
  marks:set("shadow", message.shadow == true, SHADOW_SECONDS)
  return true
end

return _M
