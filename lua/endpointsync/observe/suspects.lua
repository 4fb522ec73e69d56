-- Reports to the sidecar the pods that may be dead. The sidecar then checks them, and may *eject*
-- them from their backends. This file decides nothing, and changes no request.
--
-- A *try* is one attempt to proxy a request to a *peer*, a pod's "address:port". A try makes its
-- peer due for a report a moment later, and any answer from that peer cancels the report. So a pod
-- that keeps answering is never reported, however slow it is. For TCP and UDP, ingress-nginx has no
-- log phase in which we could see an answer. So there every peer that is tried is reported, and the
-- sidecar asks the kernel whether the connection has been made.
--
-- While a pod is suspected, every worker reports its answers too, because to the sidecar a pod with
-- a full listen queue looks like one on a lost node. An ejected pod can still get a request that
-- has no other pod left. If it answers, it is reported as "back".
--
-- Tries are noted whenever the sidecar listens, even while nginx uses the ingress controller's
-- addresses.
local guard = require("cjson.endpointsync.guard")
local memory = require("cjson.endpointsync.shared.memory")
local outcomes = require("cjson.endpointsync.observe.outcomes")
local reset_connections = require("cjson.endpointsync.pick.reset_connections")
local sidecar_socket = require("cjson.endpointsync.observe.sidecar_socket")
local upstream = require("ngx.balancer")

local IS_STREAM = ngx.config.subsystem == "stream"
local TICK_SECONDS = 0.1
local PATIENCE_TICKS = IS_STREAM and 1 or 3 -- how long a try may wait before it is reported
local FAILED = 0 -- as a peer's due tick, has it reported at the next tick, as failed
local MOST_LINES = 128 -- in a report
local CLIENT_LEFT, BAD_GATEWAY, GATEWAY_TIMEOUT = 499, 502, 504

local stock_set_peer = upstream.set_current_peer
local timer
local tick = 0
-- By peer: the tick at which to report it, its backend's name, and the kind of answer to report.
local due, backend_of, answers = {}, {}, {}

local _M = { is_idle = true } -- true while no sidecar listens

-- Makes a peer due for a report. Reading the backend's name from nginx's variables would be most of
-- this file's cost to a request, so the name is kept for as long as the peer has requests.
local function schedule_report(peer, at)
  due[peer] = at
  backend_of[peer] = at ~= FAILED and backend_of[peer] or outcomes.backend_name()
end

local function last_try_got_no_answer()
  local _, status = upstream.get_last_failure()
  return IS_STREAM or status == BAD_GATEWAY or status == GATEWAY_TIMEOUT
end

local function note_try(peer)
  local ctx = ngx.ctx
  local before = ctx.endpointsync_watched_peer
  if before and last_try_got_no_answer() then
    schedule_report(before, FAILED)
  elseif before then
    due[before], answers[before] = nil, answers[before] or "answered"
  end
  ctx.endpointsync_watched_peer = peer
  if not due[peer] then
    schedule_report(peer, tick + PATIENCE_TICKS)
  end
end

-- Wraps ngx.balancer.set_current_peer, and so sees the tries of our balancer and of
-- ingress-nginx's.
local function set_peer(peer, port, host)
  guard.run("try", note_try, peer)
  return stock_set_peer(peer, port, host)
end

-- Records how the request's last try has ended. Call it when the response's header comes, and at
-- the end of the request.
function _M.answered(ctx)
  local peer = ctx.endpointsync_watched_peer
  if peer then
    ctx.endpointsync_watched_peer = nil
    local status, request = ngx.status, ctx.endpointsync_request
    if status < CLIENT_LEFT or (ngx.var.upstream_header_time or ""):find("%d$") then
      local is_back = request and request.to_ejected == peer and status < CLIENT_LEFT
      due[peer], answers[peer] = nil, is_back and "back" or answers[peer] or "answered"
    elseif status ~= CLIENT_LEFT then
      schedule_report(peer, FAILED)
    end
  end
end

local function report()
  tick = tick + 1
  local lines, reported = {}, {}
  for peer, kind in pairs(answers) do
    answers[peer] = nil
    if #lines < MOST_LINES / 2 and (kind == "back" or memory.is_suspected(memory.slot(peer))) then
      lines[#lines + 1] = kind .. " - " .. peer
    end
  end
  for peer, backend in pairs(backend_of) do
    local at = due[peer]
    if not at then
      backend_of[peer] = nil
    elseif at <= tick and #lines < MOST_LINES then
      lines[#lines + 1] = (at == FAILED and "failed " or "waiting ") .. backend .. " " .. peer
      reported[#reported + 1] = peer
    end
  end
  if #lines > 0 and sidecar_socket.send(table.concat(lines, "\n")) then
    for _, peer in ipairs(reported) do
      memory.note_suspect(memory.slot(peer))
      due[peer] = nil
      backend_of[peer] = nil
    end
  end
end

local function on_tick()
  guard.run("suspects", report)
  guard.run("reset", reset_connections.follow)
end

-- Installs `set_peer` while a sidecar listens, and removes it otherwise. Call it every second.
function _M.follow_sidecar()
  local listening = sidecar_socket.connect()
  _M.is_idle = not listening
  if listening then
    timer = timer or ngx.timer.every(TICK_SECONDS, on_tick)
  else
    due, backend_of, answers = {}, {}, {}
  end
  if listening ~= (upstream.set_current_peer == set_peer) then
    upstream.set_current_peer = listening and set_peer or stock_set_peer
  end
end

return _M
