-- Finds the HTTP requests that went to a pod which Kubernetes had removed. It changes none of them.
--
-- Under a lease, request.lua notes a try at such a pod, which is a last resort or keeps a session.
-- In shadow mode the sidecar marks them in a dict of their own: "backend peer" gives the time.
-- "backend" alone gives the time at which it lost track, and after which earlier marks are void.
local cjson = require("cjson.safe")
local page = require("cjson.endpointsync.shared.page")
local tally = require("cjson.endpointsync.observe.tally")

local SHADOW_SECONDS = 10 -- after the sidecar's last word
local CLIENT_LEFT = 499

local marks = ngx.shared.endpointsync_marks -- absent in the stream subsystem
local in_shadow = false

local _M = {}

local function was_marked(backend, peer)
  local at = page.is_marked(backend) and marks:get(backend .. " " .. peer)
  if not at then
    return false
  end
  local began, void_at = ngx.req.start_time() + 0.001, marks:get(backend) or 0 -- it rounds down
  return at <= began and not (at <= void_at and void_at <= began)
end

local function count_marked(backend, tried, status)
  local canary = ngx.var.proxy_alternative_upstream_name
  backend = canary ~= "" and canary or backend
  for peer in tried:gmatch("[^ ,]+") do
    if was_marked(backend, peer) then
      return tally.sent(backend, status >= CLIENT_LEFT)
    end
  end
end

-- A request that goes on to a custom error page never reaches the host's log function, and its
-- backend's name has been overwritten. This runs as the first peer for that page is picked.
local function count_redirected()
  local var = ngx.var
  local tried = (var.upstream_addr or ""):match("^([^ ].-) : $")
  if tried and var.service_name then
    local status = tonumber(var.upstream_status:match("(%d+) : [^:]*$")) or 0
    local backend = var.namespace .. "-" .. var.service_name .. "-" .. var.service_port
    count_marked(backend, tried, status)
  end
end

function _M.before_try(ctx)
  if in_shadow and not ctx.balancer then
    count_redirected()
  end
end

function _M.log(ctx)
  if ctx.endpointsync_removed then
    return tally.sent(ctx.endpointsync_removed, ngx.status >= CLIENT_LEFT)
  end
  local tried = in_shadow and ngx.var.upstream_addr
  if tried and not tried:find(" : ", 1, true) then
    count_marked(ngx.var.proxy_upstream_name, tried, ngx.status)
  end
end

-- Call it every second.
function _M.follow_sidecar()
  in_shadow = marks and marks:get("shadow") or false
end

-- Takes the sidecar's message. Returns true, or nil and what is wrong with it.
function _M.mark(body)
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
      page.mark(key:match("^[^ ]*"))
      marks:add(key, at)
    else
      marks:set(key, at)
    end
  end
  marks:set("shadow", message.shadow == true, SHADOW_SECONDS)
  return true
end

return _M
