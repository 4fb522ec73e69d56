-- Joins the controller's definitions with our entries, in each worker, just before they are used.
--
-- A record holds, for one backend of the controller's last list:
--   definition  the controller's object, which we never change
--   stamp       the store's stamp when the record was last checked
--   text        the entry that the balancer was built from, false for none, nil before the build
--   balancer    what the host built
--   held        the balancer has our addresses;  touched: it has had them at some time
--   ahead       the controller's list still has a peer that ours has dropped
local cjson = require("cjson.safe")
local faults = require("cjson.endpointsync.faults")
local host = require("cjson.endpointsync.host")
local identity = require("cjson.endpointsync.identity")
local peers = require("cjson.endpointsync.peers")
local sticky = require("cjson.endpointsync.sticky")
local store = require("cjson.endpointsync.store")

local NONE = {}
local records = {}

local _M = {}

local function build(record, endpoints, draining)
  local balancer = host.build(record.definition, endpoints)
  if balancer and record.touched then
    sticky.avoid(balancer, draining)
    balancer.endpointsync_record = record
  end
  record.balancer = balancer
end

local function restore(record)
  record.held, record.ahead = false, false
  build(record, record.definition.endpoints or NONE, "")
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
  record.held, record.touched = true, true
  record.ahead = peers.has_extra(definition.endpoints or NONE, endpoints)
  build(record, endpoints, draining)
end

local function update(record)
  local stamp = store.stamp()
  if stamp == record.stamp then
    return
  end
  record.stamp = stamp
  local text = stamp and store.entry(record.name) or false
  if text == record.text or identity.is_external(record.definition) then
    return
  end
  record.text = text
  local entry = text and assert(cjson.decode(text))
  if entry and confirms(entry, record.definition) then
    override(record, entry)
  else
    restore(record)
  end
end

local function fall_back(record)
  if record.held or record.text == nil then
    record.text = record.text or false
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
  record.stamp, record.text = nil, nil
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

-- Takes the controller's list and forgets the backends that it lacks. `between` is called after
-- each backend and may yield.
function _M.define(definitions, between)
  local listed = {}
  for _, definition in ipairs(definitions) do
    local name = definition.name
    local record = records[name] or { name = name }
    if record.definition ~= definition then
      record.definition, record.held, record.ahead = definition, false, false
      invalidate(record)
    end
    listed[name] = record
    between()
  end
  records = listed
end

-- Stands in for the host's sync_backend.
function _M.sync(definition)
  local record = records[definition.name]
  if record and not identity.is_external(definition) then
    if host.balancer(record.name) ~= record.balancer then
      invalidate(record)
    end
    return refresh(record)
  end
  -- The host goes on syncing a backend that once was ExternalName. Its DNS lookup yields, so an
  -- entry can arrive meanwhile.
  if not (record and record.held) then
    host.sync_backend(definition)
    record = records[definition.name]
    if record and record.touched and not identity.is_external(record.definition) then
      host.drop(record.name)
      invalidate(record)
      refresh(record)
    end
  end
end

return _M
