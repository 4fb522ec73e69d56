-- Attaches to the HTTP subsystem: the control routes, and the merge before each pick.
local attach = require("cjson.endpointsync.attach")
local control = require("cjson.endpointsync.control")
local merge = require("cjson.endpointsync.merge")
local removed = require("cjson.endpointsync.removed")
local retry = require("cjson.endpointsync.retry")
local route = require("cjson.endpointsync.route")
local store = require("cjson.endpointsync.store")
local tally = require("cjson.endpointsync.tally")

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
      local headers = ngx.req.get_headers()
      local status, body = control.serve(method, path, headers, read_body)
      if status == control.LINE then
        return control.serve_line(assert(ngx.req.socket(true)))
      end
      ngx.status, ngx.header.content_length = status, #body
      return ngx.print(body)
    end
    stock_call()
    if method == "POST" and path == "/configuration/backends" then
      pcall(store.count, "posts")
    end
  end
end

local function choose_retry(ctx, record)
  local peer = retry.choose(record, route.serving_primary)
  if peer ~= retry.PRIMARY then
    return peer
  end
  route.to_primary(ctx)
end

local function merge_before_picks(balancer)
  local stock_rewrite, stock_balance = balancer.rewrite, balancer.balance
  function balancer.rewrite()
    if merge.is_dormant() then
      return stock_rewrite()
    end
    local record = route.refresh()
    if record and record.ahead then
      tally.rescued()
    end
    stock_rewrite()
    if record and type(record.definition.alternativeBackends) == "table" then
      record = route.chosen(ngx.ctx)
    end
    if record and record.closed then
      ngx.status = ngx.HTTP_SERVICE_UNAVAILABLE
      return ngx.exit(ngx.status)
    elseif record and record.ahead then
      tally.spared(record.name, record.ahead)
    end
  end
  function balancer.balance()
    if merge.is_dormant() then
      removed.before_stock_pick()
      return stock_balance()
    end
    local ctx = ngx.ctx
    if route.is_emptied(ctx) then
      return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE) -- or nginx would try its placeholder server
    end
    route.relieve_canary(ctx)
    local record = route.chosen(ctx)
    if record and record.leftovers then
      removed.before_pick(ctx, record.leftovers)
    end
    if not retry.send_to(choose_retry(ctx, record)) then
      return stock_balance()
    end
  end
end

function _M.attach(balancer)
  local configuration = require("configuration")
  attach(balancer, configuration, { "init_worker", "rewrite", "balance" }, add_routes)
  merge_before_picks(balancer)
end

return _M
