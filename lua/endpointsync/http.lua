-- Attaches to the HTTP subsystem: the control routes, and the merge before each pick.
local attach = require("cjson.endpointsync.attach")
local control = require("cjson.endpointsync.control")
local merge = require("cjson.endpointsync.merge")
local removed = require("cjson.endpointsync.removed")
local retry = require("cjson.endpointsync.retry")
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
        return control.serve_line(assert(ngx.req.socket(true)), headers)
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

-- Refreshes the request's backend and its canary.
local function refresh_route()
  local record = merge.refresh(ngx.var.proxy_upstream_name)
  local canaries = record and record.definition.alternativeBackends
  if type(canaries) == "table" then
    merge.refresh(canaries[1])
  end
  return record
end

-- Brings the backend of this try up to date. Returns whether our list leaves it without a peer.
local function is_emptied(ctx)
  local chosen = ctx.balancer
  if chosen then
    if not chosen.endpointsync_record then
      refresh_route() -- its backend may have become ours since
    end
    ctx.balancer = merge.successor(chosen)
    if ctx.balancer then
      return false
    end
  end
  local record = refresh_route() -- the host chooses afresh
  if record and record.balancer then
    return false
  end
  return chosen ~= nil or merge.is_held(record)
end

-- The record of the backend that this request has been given to.
local function chosen_record(ctx)
  local chosen = ctx.balancer
  return chosen and chosen.endpointsync_record
end

-- The balancer of this request's primary backend, if that has a pod.
local function serving_primary()
  local primary = refresh_route()
  return primary and not (primary.closed or primary.definition.noServer) and primary.balancer
end

local function choose_retry(record)
  local peer = retry.choose(record, serving_primary)
  if peer ~= retry.PRIMARY then
    return peer
  end
  ngx.ctx.balancer = serving_primary() or ngx.ctx.balancer
  ngx.var.proxy_alternative_upstream_name = ""
end

local function merge_before_picks(balancer)
  local stock_rewrite, stock_balance = balancer.rewrite, balancer.balance
  function balancer.rewrite()
    if merge.is_dormant() then
      return stock_rewrite()
    end
    local record = refresh_route()
    if record and record.ahead then
      tally.rescued()
    end
    stock_rewrite()
    if record and type(record.definition.alternativeBackends) == "table" then
      record = chosen_record(ngx.ctx)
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
    if is_emptied(ctx) then
      return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE) -- or nginx would try its placeholder server
    end
    local record = chosen_record(ctx)
    if record and record.leftovers then
      removed.before_pick(ctx, record.leftovers)
    end
    if not retry.send_to(choose_retry(record)) then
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
