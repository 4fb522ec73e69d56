-- Joins the controller's definitions with our entries, in each worker, just before they are used.
--
-- A record has, for one backend of the controller's last post:
--   definition  the controller's object, which we never change
--   source      whose addresses the balancer has: one of the three below
--   stamp       the store's stamp when the record was last checked
--   text        the entry as it was then, or "" for none
--   balancer    what the host built
--   touched     the source has been SIDECAR at some time
--   ahead       the controller's list still has a peer that ours has dropped
local cjson = require("cjson.safe")
local faults = require("cjson.endpointsync.faults")
local host = require("cjson.endpointsync.host")
local identity = require("cjson.endpointsync.identity")
local peers = require("cjson.endpointsync.peers")
local sticky = require("cjson.endpointsync.sticky")
local store = require("cjson.endpointsync.store")

local UNBUILT, CONTROLLER, SIDECAR = "unbuilt", "controller", "sidecar"
local NO_ENDPOINTS = {}

local records = {}

local _M = {}

function _M.is_held(record)
  return record ~= nil and record.source == SIDECAR
end

local function build(record, endpoints, draining)
  local balancer = host.build(record.definition, endpoints)
  if balancer and record.touched then
    sticky.avoid(balancer, draining)
    balancer.endpointsync_record = record
  end
  record.balancer = balancer
end

local function restore(record)
  record.source = CONTROLLER
  record.ahead = false
  build(record, record.definition.endpoints or NO_ENDPOINTS, "")
end

local function confirms(entry, definition)
  local wanted = identity.of(definition)
  for _, confirmed in ipairs(entry.identities) do
    if confirmed == wanted then
      return true
    end
  end
  return false
end

local function override(record, entry)
  local definition = record.definition
  local draining = sticky.applies(definition) and entry.draining or ""
  local endpoints = peers.endpoints(entry.peers .. " " .. draining)
  if record.balancer then
    record.balancer.endpointsync_record = record -- a request under way may still have it
  end
  record.source = SIDECAR
  record.touched = true
  record.ahead = peers.has_extra(definition.endpoints or NO_ENDPOINTS, endpoints)
  build(record, endpoints, draining)
end

local function update(record)
  local stamp = store.stamp()
  if record.source ~= UNBUILT and stamp == record.stamp then
    return
  end
  record.stamp = stamp
  if identity.is_external(record.definition) then
    return -- the host builds it, after a name lookup
  end
  local text = stamp and store.entry(record.name) or ""
  if record.source ~= UNBUILT and text == record.text then
    return
  end
  record.text = text
  if text == "" then
    return restore(record)
  end
  local entry = assert(cjson.decode(text))
  if not confirms(entry, record.definition) then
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

local function refresh(record)
  local ok, err = pcall(update, record)
  if not ok then
    faults.report(record.name, err)
    pcall(fall_back, record)
  end
end

local function invalidate(record)
  record.source = UNBUILT
  record.ahead = false
end

-- Brings one backend up to date. Returns its record, if the controller lists it. Never raises.
function _M.refresh(name)
  local record = records[name]
  if record then
    refresh(record)
  end
  return record
end

-- A request keeps the balancer that it began with. Returns the one that its next try must use, or
-- nil if that backend is now empty.
function _M.successor(balancer)
  local record = balancer.endpointsync_record
  if not record then
    return balancer
  end
  local listed = _M.refresh(record.name)
  if listed then
    return listed.balancer
  end
  refresh(record) -- the controller has removed the backend: rebuild it for this request alone
  host.drop(record.name)
  return record.balancer
end

-- Takes the controller's post and forgets the backends that it lacks. `between` is called after
-- each backend and may yield.
function _M.define(definitions, between)
  local listed = {}
  for _, definition in ipairs(definitions) do
    local name = definition.name
    local record = records[name] or { name = name, source = UNBUILT }
    if record.definition ~= definition then
      record.definition = definition
      invalidate(record)
    end
    listed[name] = record
    between()
  end
  records = listed
end

-- The host goes on syncing a backend that once was ExternalName. Its DNS lookup yields, so an entry
-- can arrive meanwhile.
local function sync_external(definition)
  if _M.is_held(records[definition.name]) then
    return
  end
  host.sync_backend(definition)
  local record = records[definition.name]
  if not record or identity.is_external(record.definition) then
    return
  end
  if record.touched then
    host.drop(record.name)
    invalidate(record)
    refresh(record)
  end
end

-- Stands in for the host's sync_backend.
function _M.sync(definition)
  local record = records[definition.name]
  if not record or identity.is_external(definition) then
    return sync_external(definition)
  end
  if host.balancer(record.name) ~= record.balancer then
    invalidate(record)
  end
  refresh(record)
end

return _M
