-- Hooks into ingress-nginx's Lua for TCP and UDP, which run in nginx's stream subsystem. It lets
-- request.lua choose each connection's pod, and notes each update (*post*) from the ingress
-- controller.
--
-- The stream subsystem shares no dict with HTTP, so the sidecar controls it through a loopback
-- listener of its own. `serve` handles that, and speaks just enough HTTP for the sidecar.
local attach = require("cjson.endpointsync.attach")
local request = require("cjson.endpointsync.pick.request")
local routes = require("cjson.endpointsync.control.routes")

local MAX_HEAD_BYTES = 4096
local TIMEOUT_MS = 5000

local _M = {}

function _M.serve()
  local socket = assert(ngx.req.socket(true))
  socket:settimeout(TIMEOUT_MS)
  local read_head = socket:receiveuntil("\r\n\r\n")
  local head = read_head(MAX_HEAD_BYTES)
  local method, path = (head or ""):match("^(%u+) (%S+) HTTP/1%.%d\r\n")
  if not method or #head >= MAX_HEAD_BYTES then
    return
  end
  local headers = {}
  for name, value in head:gmatch("\r\n([%w-]+): *([^\r]*)") do
    headers[name:lower()] = value
  end
  local status, body = routes.serve(method, path, headers, function(length)
    return socket:receive(length)
  end)
  if status == routes.UPGRADE then
    return routes.serve_push_connection(socket)
  end
  socket:send({
    "HTTP/1.1 ", status, " -\r\nConnection: close\r\nContent-Length: ", #body, "\r\n\r\n", body,
  })
end

local function count_posts(configuration)
  local stock_call = configuration.call
  function configuration.call()
    stock_call()
    routes.after_post()
    routes.after_accepted_post()
  end
end

local function hook_into_tries(balancer)
  local stock_balance = balancer.balance
  function balancer.balance()
    local outcome = request.run("balance", request.try)
    if outcome == request.REFUSED then
      -- Without a pod set, nginx would try the placeholder server in its upstream block.
      return ngx.exit(ngx.ERROR)
    elseif outcome ~= request.SENT then
      return stock_balance()
    end
  end
end

function _M.attach(balancer)
  if not ngx.shared.endpointsync_stream then
    return -- TCP and UDP are opt-in, and without our dict they are off
  end
  attach(balancer, require("tcp_udp_configuration"), { "init_worker", "balance" }, count_posts)
  hook_into_tries(balancer)
end

return _M
