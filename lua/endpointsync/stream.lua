-- Attaches to the stream subsystem. Its control routes have a loopback listener of their own,
-- which speaks just enough HTTP for the sidecar.
local attach = require("cjson.endpointsync.attach")
local control = require("cjson.endpointsync.control")
local merge = require("cjson.endpointsync.merge")
local retry = require("cjson.endpointsync.retry")
local store = require("cjson.endpointsync.store")
local tally = require("cjson.endpointsync.tally")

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
  if status == control.LINE then
    return control.serve_line(socket)
  end
  socket:send({
    "HTTP/1.1 ", status, " -\r\nConnection: close\r\nContent-Length: ", #body, "\r\n\r\n", body,
  })
end

local function count_posts(configuration)
  local stock_call = configuration.call
  function configuration.call()
    stock_call()
    pcall(store.count, "posts")
  end
end

local function merge_before_picks(balancer)
  local stock_balance = balancer.balance
  function balancer.balance()
    if merge.is_dormant() then
      return stock_balance()
    end
    -- A tick of the host that has waited for DNS ends by dropping what it did not see.
    local record = merge.verify(ngx.var.proxy_upstream_name)
    if not merge.is_held(record) then
      return stock_balance()
    end
    if not record.balancer then
      return ngx.exit(ngx.ERROR) -- or nginx would try its placeholder server
    end
    if retry.send_to(retry.choose(record)) then
      return
    end
    if record.ahead then
      tally.rescued()
    end
    return stock_balance()
  end
end

function _M.attach(balancer)
  if not ngx.shared.endpointsync_stream then
    return -- TCP and UDP are opt-in
  end
  attach(balancer, require("tcp_udp_configuration"), { "init_worker", "balance" }, count_posts)
  merge_before_picks(balancer)
end

return _M
