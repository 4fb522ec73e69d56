-- Counts for `report`. Each worker adds them up, and leaves them in the dict for the sidecar.
local cjson = require("cjson.safe")
local store = require("cjson.endpointsync.shared.store")

local FLUSH_SECONDS = 0.2
local SENT, FAILED, SPARED = 2, 3, 4 -- places in a row, after the backend's name

local rows, flush_is_due = {}, false

local _M = {}

local function flush()
  local listed = {}
  for _, row in pairs(rows) do
    listed[#listed + 1] = row
  end
  if listed[1] then
    store.leave_tally(cjson.encode(listed))
  end
  rows, flush_is_due = {}, false
end

local function flush_soon()
  flush_is_due = flush_is_due or ngx.timer.at(FLUSH_SECONDS, flush)
  if not flush_is_due then
    flush() -- an old worker gets no timer
  end
end

local function add(backend, place, amount)
  local row = rows[backend] or { backend, 0, 0, 0 }
  rows[backend] = row
  row[place] = row[place] + amount
  flush_soon()
end

-- A request has been sent to a pod that Kubernetes had removed.
function _M.sent(backend, failed)
  add(backend, SENT, 1)
  if failed then
    add(backend, FAILED, 1)
  end
end

-- Stock would have sent this request to a pod that we had taken out, with this probability.
function _M.spared(backend, probability)
  add(backend, SPARED, probability)
end

return _M
