-- Attaches to the HTTP subsystem: the control routes, and the merge before each pick.
local control = require("cjson.endpointsync.control")
local intake = require("cjson.endpointsync.intake")
local merge = require("cjson.endpointsync.merge")
local store = require("cjson.endpointsync.store")

local _M = {}

local function read_body()
  ngx.req.read_body()
  local body, path = ngx.req.get_body_data(), ngx.req.get_body_file()
  if path then
    local file = assert(io.open(path, "rb"))
    body = file:read("*a")
    file:close()
  end
  return body
end

local function add_routes(configuration)
  local stock_call = configuration.call
  function configuration.call()
    local path, method = ngx.var.uri, ngx.req.get_method()
    if path:sub(1, #control.PREFIX) == control.PREFIX then
      local status, body = control.serve(method, path, ngx.req.get_headers(), read_body)
      ngx.status, ngx.header.content_length = status, #body
      return ngx.print(body)
    end
    stock_call()
    if method == "POST" and path == "/configuration/backends" then
      pcall(store.count, "posts")
    end
  end
end

-- Refreshes the request's backend and its canary.
local function refresh_route()
  local record = merge.refresh(ngx.var.proxy_upstream_name)
  local canaries = record and record.definition.alternativeBackends
  if type(canaries) == "table" then
    merge.refresh(canaries[1])
  end
  return record
end

-- Returns whether the host has a peer for this try, or would have none without us either.
local function refresh_try()
  local ctx = ngx.ctx
  local chosen = ctx.balancer
  if chosen then
    if not chosen.endpointsync_record then
      refresh_route() -- its backend may have become ours since
    end
    ctx.balancer = merge.successor(chosen)
    if ctx.balancer then
      return true
    end
  end
  local record = refresh_route() -- the host chooses afresh
  return record and record.balancer or not (chosen or record and record.held)
end

local function merge_before_picks(balancer)
  local stock_rewrite, stock_balance = balancer.rewrite, balancer.balance
  function balancer.rewrite()
    local record = refresh_route()
    if record and record.ahead then
      store.count("rescued")
    end
    return stock_rewrite()
  end
  function balancer.balance()
    if not refresh_try() then
      return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE) -- or nginx would try its placeholder server
    end
    return stock_balance()
  end
end

function _M.attach(balancer)
  local configuration = require("configuration")
  assert(type(configuration.call) == "function", "unknown host: it exports no call")
  control.open(configuration)
  add_routes(configuration)
  local ok, err =
    pcall(intake.attach, balancer, configuration, { "init_worker", "rewrite", "balance" })
  if not ok then
    control.passive = tostring(err) -- the routes stay, to tell the sidecar why
    error(err, 0)
  end
  merge_before_picks(balancer)
end

return _M
