-- As much of nginx's Lua API, and of the C library, as our Lua and the stand-in use.
-- It returns `fake`, whose fields say what time it is and what is running.
-- luacheck: globals ngx os.clock os.time math.random
local python = ...
local ffi = require("ffi")

local fake = {
  now = 0, -- the monotonic clock
  cached_now = nil, -- what ngx.now() says in its place, while the master loads nginx.conf
  phase = "init",
  worker = nil,
  request = nil,
  pages = {}, -- what has been mapped
  has_changed = false, -- a shared dict has had a write that may concern a request
}

-- Shared dicts

local Dict = {}
Dict.__index = Dict

function Dict:get(key)
  local item = self.items[key]
  if item and item.expires and item.expires <= fake.now then
    self.items[key] = nil
  elseif item then
    return item.value, item.flags
  end
  return nil
end

-- A heartbeat rewrites counters and short records of numbers, and changes no request.
local function is_routine(old, new)
  return type(new) ~= "string" or old == new or not new:find("[%[{]")
end

function Dict:set(key, value, seconds, flags)
  local old = self.items[key]
  if type(value) == "string" and #value > python.most_bytes then
    self.items[key] = nil -- as in nginx, which has freed the old value to make room
    return false, "no memory"
  end
  if self.is_watched and not (old and value ~= nil and is_routine(old.value, value)) then
    fake.has_changed = true
  end
  self.items[key] = value ~= nil and {
    value = value, flags = flags ~= 0 and flags or nil,
    expires = seconds and seconds > 0 and fake.now + seconds,
  } or nil
  return true
end

function Dict:add(key, ...)
  if self:get(key) ~= nil then
    return false, "exists"
  end
  return self:set(key, ...)
end

function Dict:incr(key, amount, initial, seconds)
  if self:get(key) == nil and not (initial and self:set(key, initial, seconds)) then
    return nil, "not found"
  end
  local item = self.items[key]
  item.value = item.value + amount
  return item.value
end

function Dict:delete(key)
  self:set(key, nil)
end

function Dict:get_keys()
  local keys = {}
  for key in pairs(self.items) do
    keys[#keys + 1] = self:get(key) ~= nil and key or nil
  end
  table.sort(keys)
  return keys
end

function Dict:flush_all()
  self.items = {}
end

function Dict:rpush(key, value)
  self.lists[key] = self.lists[key] or {}
  table.insert(self.lists[key], value)
  return #self.lists[key]
end

function Dict:lpop(key)
  return table.remove(self.lists[key] or {}, 1)
end

function Dict:llen(key)
  return self.lists[key] and #self.lists[key] or 0
end

function Dict.capacity()
  return 2 ^ 25
end

Dict.free_space, Dict.safe_set, Dict.safe_add = Dict.capacity, Dict.set, Dict.add

local function new_dict(dicts, name)
  dicts[name] = setmetatable({ items = {}, lists = {} }, Dict)
  dicts[name].is_watched = name == "endpointsync_http"
  return dicts[name]
end

-- ngx

local digests

local function remembered(name)
  return function(text)
    digests[name][text] = digests[name][text] or python[name](text)
    return digests[name][text]
  end
end

local function nothing() end

local function unix_time()
  return (fake.cached_now or fake.now) + python.unix_offset
end

local function add_timer(seconds, interval, action, ...)
  if fake.worker.is_exiting then
    return nil, "process exiting"
  end
  local timer = { at = fake.now + seconds, interval = interval, action = action, ... }
  table.insert(fake.worker.timers, timer)
  return true
end

ngx = {
  ERR = 4, WARN = 5, NOTICE = 6, INFO = 7, HTTP_CREATED = 201, HTTP_SERVICE_UNAVAILABLE = 503,
  config = { subsystem = "http" },
  header = {},
  md5 = remembered("md5"), sha1_bin = remembered("sha1"), crc32_long = remembered("crc32"),
  update_time = nothing,
  now = function() return math.floor(unix_time() * 1000) / 1000 end,
  time = function() return math.floor(unix_time()) end,
  get_phase = function() return fake.phase end,
  print = function(text) fake.request.answer = text end,
  exit = function(status) ngx.status, fake.request.has_exited = status, true end,
  log = function(level, ...)
    if level <= ngx.ERR then
      python.complain(table.concat({ ... }))
    end
  end,
  unescape_uri = function(text)
    return (text:gsub("%+", " "):gsub("%%(%x%x)", function(hex)
      return string.char(tonumber(hex, 16))
    end))
  end,
  req = {
    read_body = nothing, get_body_file = nothing, start_time = unix_time,
    get_method = function() return fake.request.method end,
    get_headers = function() return fake.request.headers or {} end,
    get_body_data = function() return fake.request.body end,
    is_internal = function() return fake.request.is_internal or false end,
  },
  timer = {
    at = function(seconds, ...) return add_timer(seconds, nil, ...) end,
    every = function(seconds, ...) return add_timer(seconds, seconds, ...) end,
  },
  worker = {
    count = function() return 1 end,
    id = function() return 0 end,
    pid = function() return fake.worker.pid end,
    exiting = function() return fake.worker.is_exiting end,
  },
}

os.time = ngx.time

-- Work takes no time here, so nothing gives way to requests.
function os.clock()
  return 0
end

-- ingress-nginx draws from 100 to see whether a canary takes a request.
local random = math.random
function math.random(...)
  return ... == 100 and fake.request.luck or random(...)
end

-- The C library. Files are real, and so is every call that is not here.

local function succeed()
  return 0
end

local function fail()
  return -1
end

local C = {
  endpointsync_kill = succeed, endpointsync_flock = succeed,
  endpointsync_socket = fail, endpointsync_connect = fail, -- no sidecar listens for suspects
}

function C.endpointsync_clock_gettime(_, out)
  out.seconds, out.nanoseconds = math.floor(fake.now), fake.now % 1 * 1e9
end

function C.endpointsync_mmap(_, size)
  table.insert(fake.pages, ffi.new("uint8_t[?]", size))
  return ffi.cast("intptr_t", fake.pages[#fake.pages])
end

local declared = {}

fake.ffi = setmetatable({
  C = setmetatable(C, { __index = ffi.C }),
  cdef = function(text, ...) -- every worker declares the same types, in what is one LuaJIT
    if not declared[text] then
      declared[text] = true
      ffi.cdef(text, ...)
    end
  end,
}, { __index = ffi })

-- A new nginx has new shared memory.
function fake.start()
  ngx.shared = setmetatable({}, { __index = new_dict })
  fake.pages, digests = {}, { md5 = {}, sha1 = {}, crc32 = {} }
end

return fake
