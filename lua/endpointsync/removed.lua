-- Finds the HTTP requests that went to a pod which Kubernetes had removed. It changes none of them.
--
-- Under a lease, those pods are the last resort and the draining ones, and the record knows them.
-- In shadow mode the sidecar marks them in a dict of their own: "backend peer" gives the time.
-- "backend" alone gives the time at which it lost track, and after which earlier marks are void.
local cjson = require("cjson.safe")
local faults = require("cjson.endpointsync.faults")
local page = require("cjson.endpointsync.page")
local tally = require("cjson.endpointsync.tally")

local SHADOW_SECONDS = 10 -- after the sidecar's last word
local WATCH_POLLS = 200 -- three tries at the host's default time-outs
local CLIENT_LEFT = 499

local marks = ngx.shared.endpointsync_marks -- absent in the stream subsystem
local in_shadow = false
local watch_polls = 0 -- for so many more seconds, a request that ends may have had leftovers

local _M = {}

local function was_marked(backend, peer)
  local at = page.is_marked(backend) and marks:get(backend .. " " .. peer)
  if not at then
    return false
  end
  local began, void_at = ngx.req.start_time() + 0.001, marks:get(backend) or 0 -- it rounds down
  return at <= began and not (at <= void_at and void_at <= began)
end

local function count(backend, tried, status, leftovers)
  local canary = ngx.var.proxy_alternative_upstream_name
  backend = canary ~= "" and canary or backend
  for peer in tried:gmatch("[^ ,]+") do
    if leftovers and leftovers[peer] or not leftovers and was_marked(backend, peer) then
      return tally.sent(backend, status >= CLIENT_LEFT)
    end
  end
end

local function count_request(leftovers)
  local tried = ngx.var.upstream_addr
  if tried and not tried:find(" : ", 1, true) then
    count(ngx.var.proxy_upstream_name, tried, ngx.status, leftovers)
  end
end

-- A request that goes on to a custom error page never reaches the host's log function, and its
-- backend's name has been overwritten. This runs as the first peer for that page is picked.
local function count_redirected()
  local var = ngx.var
  local tried = (var.upstream_addr or ""):match("^([^ ].-) : $")
  if tried and var.service_name then
    local status = tonumber(var.upstream_status:match("(%d+) : [^:]*$")) or 0
    count(var.namespace .. "-" .. var.service_name .. "-" .. var.service_port, tried, status)
  end
end

local function guarded(action, argument)
  local ok, err = pcall(action, argument)
  if not ok then
    faults.report("removed", err)
  end
end

-- Call it before each pick without a lease.
function _M.before_stock_pick()
  if in_shadow and not ngx.ctx.balancer then
    guarded(count_redirected)
  end
end

-- Call it before each pick from a backend whose record has leftovers.
function _M.before_pick(ctx, leftovers)
  ctx.endpointsync_leftovers = leftovers
  watch_polls = WATCH_POLLS
end

function _M.attach(balancer)
  local stock_log = balancer.log
  if not (marks and stock_log) then
    return
  end
  function balancer.log()
    local leftovers = watch_polls > 0 and ngx.ctx.endpointsync_leftovers
    if leftovers or in_shadow then
      guarded(count_request, leftovers)
    end
    return stock_log()
  end
end

-- Call it every second.
function _M.follow_sidecar()
  in_shadow = marks and marks:get("shadow") or false
  watch_polls = watch_polls - 1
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
