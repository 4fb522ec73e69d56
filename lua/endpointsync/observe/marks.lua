-- The pods that Kubernetes has removed from the backends in shadow mode. The sidecar marks them in
-- a dict of their own: "backend peer" gives the time. "backend" alone gives the time at which it
-- lost track, and after which earlier marks are void.
local cjson = require("cjson.safe")
local page = require("cjson.endpointsync.shared.page")

local SHADOW_SECONDS = 10 -- after the sidecar's last word

local marks = ngx.shared.endpointsync_marks -- absent in the stream subsystem

local _M = { in_shadow = false } -- whether any backend is

-- Whether the pod was gone when this request began.
function _M.was_removed(backend, peer)
  local at = marks:get(backend .. " " .. peer)
  if not at then
    return false
  end
  local began, void_at = ngx.req.start_time() + 0.001, marks:get(backend) or 0 -- it rounds down
  return at <= began and not (at <= void_at and void_at <= began)
end

-- Call it every second.
function _M.follow_sidecar()
  _M.in_shadow = marks and marks:get("shadow") or false
end

-- Takes the sidecar's message. Returns true, or nil and what is wrong with it.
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
