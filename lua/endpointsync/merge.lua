-- Joins the controller's definitions with our entries, in each worker, just before they are used.
-- So under a lease, a balancer is built only when a request needs it.
--
-- Without a lease the merge is dormant: it has no records, and only remembers the host's last post
-- so that it can wake up inside any request. The first poll after a lease has ended puts it back.
local host = require("cjson.endpointsync.host")
local identity = require("cjson.endpointsync.identity")
local page = require("cjson.endpointsync.page")
local Record = require("cjson.endpointsync.record")

local dormant = true
local posted = {} -- the definitions in the last post that the host has read
local records = {} -- by name

local _M = { is_held = Record.is_held }

local function index(between)
  local listed = {}
  for _, definition in ipairs(posted) do
    local record = records[definition.name] or Record.new(definition)
    if record.definition ~= definition then
      record.definition = definition
      Record.invalidate(record)
    end
    listed[record.name] = record
    between()
  end
  records = listed
end

local function never_yield() end

local function wake()
  dormant = false
  index(never_yield)
  for name, record in pairs(records) do
    record.balancer = host.balancer(name)
  end
end

-- Whether the host is to be left alone. This is all that a request costs without a lease.
function _M.is_dormant()
  if dormant and page.has_lease() then
    wake()
  end
  return dormant
end

local function give_back(between)
  for _, record in pairs(records) do
    if Record.is_unlike_stock(record) or identity.is_external(record.definition) then
      Record.refresh(record)
      between()
    end
  end
end

-- Like is_dormant, but also ends what is left of a lease that is over. `between` may yield.
function _M.settle(between)
  if dormant or page.has_lease() then
    return _M.is_dormant()
  end
  give_back(between)
  give_back(never_yield) -- a lease may have come meanwhile
  if page.has_lease() then
    return false
  end
  for _, record in pairs(records) do
    if record.balancer then
      record.balancer.endpointsync_record = nil -- or a retry under the next lease would use it
    end
  end
  records = {}
  dormant = true
  return true
end

-- Takes a post and forgets the backends that it lacks. `between` is called after each backend and
-- may yield.
function _M.define(definitions, between)
  posted = definitions
  if not dormant then
    index(between)
  end
end

-- Brings one backend up to date. Returns its record, if the controller lists it. Never raises.
function _M.refresh(name)
  local record = records[name]
  if record then
    Record.refresh(record)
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
  Record.refresh(record) -- the controller has removed the backend: rebuild it for this request
  host.drop(record.name)
  return record.balancer
end

-- The host goes on syncing a backend that once was ExternalName. Its DNS lookup yields, so an entry
-- can arrive meanwhile.
local function let_the_host_sync(definition)
  if records[definition.name] and Record.is_held(_M.refresh(definition.name)) then
    return
  end
  host.sync_backend(definition)
  local record = records[definition.name]
  if record and record.touched and not identity.is_external(record.definition) then
    host.drop(record.name)
    Record.invalidate(record)
    Record.refresh(record)
  end
end

-- Notices if the host has dropped or replaced the balancer.
local function check_balancer(record)
  if record and host.balancer(record.name) ~= record.balancer then
    Record.invalidate(record)
  end
end

function _M.verify(name)
  check_balancer(records[name])
  return _M.refresh(name)
end

-- Stands in for the host's sync_backend.
function _M.sync(definition)
  if not records[definition.name] or identity.is_external(definition) then
    return let_the_host_sync(definition)
  end
  check_balancer(records[definition.name])
end

return _M
