-- One backend in one worker: keeps its balancer in step with our entry for it.
--
-- A record has:
--   name, definition  the controller's object, which we never change
--   source      whose addresses the balancer has: one of the three below
--   slot, stamp its place in the page, and the stamp there when the record was last checked
--   text        the entry as it was then, or "" for none
--   balancer    what the host built
--   touched     the source has been SIDECAR since the backend last was ExternalName
-- and, while the source is SIDECAR:
--   differs     the balancer is not what the controller's list would give
--   ahead       the share of the controller's list that the balancer lacks, unless that is none
--   leftovers   the set of terminating peers that a try may go to, if there are any
--   starved     the balancer has no ready pod
--   closed      the balancer has no pod, and only stands in the way to the backend's canary
-- retry.lua adds `groups` and `failed_at`.
local cjson = require("cjson.safe")
local choice = require("cjson.endpointsync.choice")
local faults = require("cjson.endpointsync.faults")
local host = require("cjson.endpointsync.host")
local identity = require("cjson.endpointsync.identity")
local page = require("cjson.endpointsync.page")
local peers = require("cjson.endpointsync.peers")
local reseat = require("cjson.endpointsync.reseat")
local sticky = require("cjson.endpointsync.sticky")
local store = require("cjson.endpointsync.store")

local UNBUILT, CONTROLLER, SIDECAR = "unbuilt", "controller", "sidecar"
local NO_ENDPOINTS = {}
-- The host finds a canary only through its primary's balancer, and builds none without a pod.
local PLACEHOLDER = { { address = "0.0.0.1", port = "1" } }

local _M = {}

local function set_source(record, source)
  record.source = source
  record.differs = nil
  record.ahead = nil
  record.leftovers = nil
  record.starved = nil
  record.closed = nil
  record.groups = nil
end

local function refuse()
  return ngx.exit(ngx.HTTP_SERVICE_UNAVAILABLE)
end

local function never()
  return false
end

local function build(record, endpoints, draining)
  local balancer = host.build(record.definition, endpoints)
  if balancer and record.touched then
    sticky.avoid(balancer, draining)
    balancer.balance = record.closed and refuse or nil -- nil gives it its own method back
    balancer.is_affinitized = record.closed and never or nil -- or a cookie bars the canary
    balancer.endpointsync_record = record
  end
  record.balancer = balancer
end

local function restore(record)
  set_source(record, CONTROLLER)
  build(record, record.definition.endpoints or NO_ENDPOINTS, NO_ENDPOINTS)
end

local function override(record, entry)
  local definition = record.definition
  local theirs = definition.endpoints or NO_ENDPOINTS
  local endpoints = choice.ready(entry, definition)
  local ready_count = #endpoints
  local draining = sticky.applies(definition) and peers.endpoints(entry.draining) or NO_ENDPOINTS
  if ready_count == 0 then
    endpoints = choice.last_resort(entry, definition)
    -- A canary's draining pods would draw new sessions from its primary, only to refuse them.
    draining = definition.noServer and NO_ENDPOINTS or select(2, peers.divide(draining, endpoints))
  end
  for _, endpoint in ipairs(draining) do
    endpoints[#endpoints + 1] = endpoint
  end
  if record.balancer then
    record.balancer.endpointsync_record = record -- a request under way may still have it
  end
  set_source(record, SIDECAR)
  record.touched = true
  local _, dropped = peers.divide(theirs, endpoints)
  record.ahead = #dropped > 0 and #dropped / #theirs
  record.leftovers = choice.leftovers(entry, definition)
  record.starved = ready_count == 0
  record.closed = #endpoints == 0 and type(definition.alternativeBackends) == "table"
  record.differs = record.ahead or record.closed or ready_count ~= #theirs or #draining > 0
  reseat.during(record.balancer, function()
    build(record, record.closed and PLACEHOLDER or endpoints, draining)
  end)
end

-- The host would go on using our balancer, with all that we have changed in it.
local function leave_to_the_host(record)
  if record.touched then
    host.drop(record.name)
    record.balancer = nil
    record.touched = false
  end
end

local function update(record)
  if identity.is_external(record.definition) then
    return leave_to_the_host(record) -- which builds it, after a name lookup
  end
  local text = record.stamp and store.entry(record.name, store.floor()) or ""
  if record.source ~= UNBUILT and text == record.text then
    return
  end
  record.text = text
  if text == "" then
    return restore(record)
  end
  local entry = assert(cjson.decode(text))
  if not choice.confirms(entry, record.definition) then
    return restore(record)
  end
  override(record, entry)
end

local function fall_back(record)
  if record.source ~= CONTROLLER then
    host.drop(record.name) -- it may be half built
  end
  restore(record)
end

function _M.new(definition)
  local name = definition.name
  return { name = name, slot = page.slot(name), definition = definition, source = UNBUILT }
end

function _M.is_held(record)
  return record ~= nil and record.source == SIDECAR
end

-- Whether the host's balancer may not be what the controller's list gives.
function _M.is_unlike_stock(record)
  return record.differs or record.source == UNBUILT
end

-- Has the next refresh rebuild the balancer.
function _M.invalidate(record)
  set_source(record, UNBUILT)
  record.stamp = nil
end

-- Never raises: after an error, the balancer has the controller's list.
function _M.refresh(record)
  local stamp = page.stamp(record.slot)
  if stamp == record.stamp then
    return
  end
  record.stamp = stamp
  local ok, err = pcall(update, record)
  if not ok then
    faults.report(record.name, err)
    pcall(fall_back, record)
  end
end

return _M
