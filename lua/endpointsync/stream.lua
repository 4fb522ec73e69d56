-- Attaches to the stream subsystem. Its control routes have a loopback listener of their own,
-- which speaks just enough HTTP for the sidecar.
local control = require("cjson.endpointsync.control")
local intake = require("cjson.endpointsync.intake")
local merge = require("cjson.endpointsync.merge")
local store = require("cjson.endpointsync.store")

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
  local status, body = control.serve(method, path, headers, function(length)
    return socket:receive(length)
  end)
  socket:send({
    "HTTP/1.1 ", status, " -\r\nConnection: close\r\nContent-Length: ", #body, "\r\n\r\n", body,
  })
end

function _M.attach(balancer)
  if not ngx.shared.endpointsync_stream then
    return -- TCP and UDP are opt-in
  end
  local configuration = require("tcp_udp_configuration")
  assert(type(configuration.call) == "function", "unknown host: it exports no call")
  control.open(configuration)
  local ok, err = pcall(intake.attach, balancer, configuration, { "init_worker", "balance" })
  if not ok then
    control.passive = tostring(err)
    error(err, 0)
  end

  local stock_call, stock_balance = configuration.call, balancer.balance
  function configuration.call()
    stock_call()
    pcall(store.count, "posts")
  end
  function balancer.balance()
    local record = merge.refresh(ngx.var.proxy_upstream_name)
    if record and record.held and not record.balancer then
      return ngx.exit(ngx.ERROR) -- or nginx would try its placeholder server
    elseif record and record.ahead then
      store.count("rescued")
    end
    return stock_balance()
  end
end

return _M
