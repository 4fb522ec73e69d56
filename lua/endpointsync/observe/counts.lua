-- Adds up one worker's counts of failed and misdirected requests, for the sidecar's reports. A
-- timer moves them to the shared dict, from which the sidecar fetches them, so that no request has
-- to take the dict's lock.
--
-- Each backend has a *row* of counts, whose fields are those of `RequestCounts` in channel.py.
-- `is_enforced` is true if the request used the sidecar's addresses, and false in shadow mode.
local cjson = require("cjson.safe")
local store = require("cjson.endpointsync.shared.store")

local FLUSH_SECONDS = 0.2
local MOST_FAILURES = 200 -- different pairs of pod and kind of failure, between two flushes

local rows, failures, flush_is_due = {}, 0, false

local _M = {}

local function flush()
  local listed = {}
  for _, row in pairs(rows) do
    listed[#listed + 1] = row
  end
  if listed[1] then
    store.queue_counts(cjson.encode(listed))
  end
  rows, failures, flush_is_due = {}, 0, false
end

local function row_of(backend, is_enforced)
  local key = is_enforced and backend or backend .. " in shadow"
  rows[key] = rows[key] or { backend = backend, is_enforced = is_enforced, failures = {} }
  return rows[key]
end

local function flush_soon()
  flush_is_due = flush_is_due or ngx.timer.at(FLUSH_SECONDS, flush)
  if not flush_is_due then
    flush() -- a worker that is shutting down gets no timer
  end
end

function _M.add(backend, is_enforced, field, amount)
  local row = row_of(backend, is_enforced)
  row[field] = (row[field] or 0) + amount
  flush_soon()
end

-- Counts the present request under the location that has served it, with the time at which it
-- began. The key comes only from nginx.conf, so no client can make the row grow.
function _M.add_by_location(backend, is_enforced, field)
  local row, var = row_of(backend, is_enforced), ngx.var
  local location = ("%s/%s %s %s"):format(var.namespace or "", var.ingress_name or "",
    var.server_name or "", var.location_path or "")
  row[field] = row[field] or {}
  local known = row[field][location]
  row[field][location] = { (known and known[1] or 0) + 1, ngx.req.start_time() }
  flush_soon()
end

-- Records that a request for the backend has just succeeded.
function _M.answered(backend, is_enforced)
  row_of(backend, is_enforced).answered_at = ngx.now()
  flush_soon()
end

function _M.failed_try(backend, is_enforced, peer, kind)
  local known, key = row_of(backend, is_enforced).failures, peer .. " " .. kind
  if known[key] then
    known[key] = { known[key][1] + 1, ngx.now() }
  elseif failures < MOST_FAILURES then
    known[key], failures = { 1, ngx.now() }, failures + 1
  end
  flush_soon()
end

return _M
