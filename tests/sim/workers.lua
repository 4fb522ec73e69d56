-- nginx's workers. Each loads our Lua and the stand-in for itself, as if it had its own Lua
-- state. They are entered only where nginx enters them: at init, timers, and a request's phases.
-- luacheck: globals ngx require package.loaded
local fake, our_folder, standin_folder = ...
local cjson = require("cjson.safe")
local real_require = require

local CROWD, MANY = 12, 40 -- requests

local _M = {}

-- Modules

local round_robin = {}
round_robin.__index = round_robin

function round_robin:balance()
  local request = fake.request
  self.turn = (self.turn or 0) % #self.peers + 1
  if not request.balancer then
    request.balancer, request.offered = self, self.peers[self.turn]
  end
  return self.peers[self.turn]
end

local function succeed()
  return true
end

local function set_current_peer(peer)
  fake.request.peer = peer
  return true
end

local FAKES = {
  ffi = function() return fake.ffi end,
  ["cjson.safe"] = function() return cjson end,
  pickers = function() return function() return round_robin end end,
  ["resty.core.base"] = function()
    return { get_request = function() return fake.request.number end }
  end,
  ["ngx.balancer"] = function()
    return {
      set_more_tries = succeed, set_current_peer = set_current_peer,
      get_last_failure = function() end,
    }
  end,
}

local compiled = setmetatable({}, {
  __index = function(chunks, name)
    local ours = name:match("^cjson%.(endpointsync%..*)")
    local path = ours and our_folder .. "/" .. ours:gsub("%.", "/") or standin_folder .. "/" .. name
    chunks[name] = FAKES[name] or ours and assert(loadfile(path .. ".lua"))
      or loadfile(path .. ".lua") or function() return real_require(name) end
    return chunks[name]
  end,
})

function require(name)
  local loaded = fake.worker.loaded
  loaded[name] = loaded[name] or compiled[name](name)
  return loaded[name]
end

local function enter(worker, phase, now)
  fake.worker, fake.phase, fake.now, package.loaded = worker, phase, now, worker.loaded
end

-- ingress-nginx's balancers, which have the controller's lists. It sometimes replaces that table.
local function finder_of_stock(balancer)
  local owner = balancer.route_to_alternative_balancer
  for index = 1, debug.getinfo(owner, "u").nups do
    if debug.getupvalue(owner, index) == "balancers" then
      return function(name) return select(2, debug.getupvalue(owner, index))[name] end
    end
  end
end

-- ingress-nginx also takes the servers' certificates. An empty body stands for a post that fails.
local function add_route_for_servers(configuration)
  local call = configuration.call
  function configuration.call()
    if ngx.var.uri ~= "/configuration/servers" then
      return call()
    end
    ngx.status = fake.request.body == "" and 500 or 201
  end
end

-- The master began to load nginx.conf at `began`, and its worker starts now.
function _M.load(pid, began, now)
  local worker = { pid = pid, loaded = {}, timers = {}, test_requests = {}, is_exiting = false }
  enter(worker, "init", now)
  fake.cached_now = began
  worker.phases, worker.configuration = require("lua_ingress"), require("configuration")
  add_route_for_servers(worker.configuration)
  worker.balancer = require("balancer")
  worker.stock = finder_of_stock(worker.balancer)
  require("cjson.endpointsync.http").attach(worker.balancer)
  fake.phase, fake.cached_now = "init_worker", nil
  worker.balancer.init_worker()
  return worker
end

-- Timers run once a second, which is how often ingress-nginx looks for a post.
function _M.tick(worker, now)
  enter(worker, "timer", now)
  local timers = worker.timers
  worker.timers = {}
  for _, timer in ipairs(timers) do
    local is_due = timer.at <= now + 1e-6
    if timer.interval or not is_due then
      timer.at = is_due and now + timer.interval or timer.at
      table.insert(worker.timers, timer)
    end
    if is_due then
      timer.action(false, unpack(timer))
    end
  end
end

-- The status port

local headers_by_text = {}

local function parse_headers(text)
  local headers = {}
  for name, value in text:gmatch("([^\r\n:]+): ([^\r\n]*)") do
    headers[name:lower()] = value
  end
  headers_by_text[text] = headers
  return headers
end

-- Returns the status, the body, and whether a request may now be served otherwise.
function _M.serve(worker, now, method, path, head, body)
  enter(worker, "content", now)
  local headers = headers_by_text[head] or parse_headers(head)
  fake.request, fake.has_changed = { method = method, headers = headers, body = body }, false
  ngx.var, ngx.ctx, ngx.status = { uri = path, request_uri = path }, {}, 200
  worker.configuration.call()
  return ngx.status, fake.request.answer or "", fake.has_changed
end

-- Clients' requests

function _M.add_test_request(worker, variables, luck, is_internal)
  variables.scheme, variables.proxy_alternative_upstream_name = "https", ""
  local test_request = { lookup = { __index = variables }, luck = luck, is_internal = is_internal }
  table.insert(worker.test_requests, test_request)
end

local function begin(worker, test_request, number)
  local request = {
    number = number, luck = test_request.luck, is_internal = test_request.is_internal,
    method = "GET", var = setmetatable({}, test_request.lookup), ctx = {},
    balancer = false, offered = false, peer = false,
  }
  fake.request, fake.phase, ngx.var, ngx.ctx, ngx.status =
    request, "rewrite", request.var, request.ctx, 0
  worker.balancer.rewrite()
  if not request.has_exited then
    fake.phase = "balancer"
    worker.balancer.balance()
  end
  return request
end

local function answer(worker, request)
  fake.request, fake.phase, ngx.var, ngx.ctx = request, "log", request.var, request.ctx
  ngx.status = request.peer and 200 or 503
  if request.peer then
    request.var.upstream_addr, request.var.upstream_status = request.peer, "200"
  end
  worker.phases.header()
  worker.balancer.log()
end

local function keys(set)
  local list = {}
  for key in pairs(set) do
    list[#list + 1] = key or nil
  end
  table.sort(list)
  return table.concat(list, " ")
end

-- Sends requests until round robin has gone round once. If our Lua passes over a pod that round
-- robin has offered, it picks at random, and so `most` are sent. Unless `overlapping`, each request
-- is answered before the next begins.
local function send(worker, test_request, most, overlapping)
  local open, peers, is_in_turn, first = {}, {}, true, nil
  for number = 1, most do
    local request = begin(worker, test_request, number)
    first, peers[request.peer] = first or request, true
    is_in_turn = is_in_turn and request.peer == request.offered
      and request.balancer == first.balancer
    if overlapping then
      open[number] = request
    else
      answer(worker, request)
    end
    if is_in_turn and number > (first.balancer and #first.balancer.peers or 0) then
      break
    end
  end
  for _, request in ipairs(open) do
    answer(worker, request)
  end
  return keys(peers), is_in_turn, first
end

local function is_ours(worker, request)
  local balancer = request.balancer
  if balancer then
    return balancer ~= worker.stock(balancer.backend.name)
  end
  return request.peer or worker.stock(request.var.proxy_upstream_name)
end

-- Returns a line for each test request: whether the list is ours, where its first try can go, and
-- where it can go while the pods on trial are busy with other requests.
function _M.sample(worker, now)
  enter(worker, "rewrite", now)
  local lines = {}
  for i, test_request in ipairs(worker.test_requests) do
    local crowded, is_in_turn, first = send(worker, test_request, CROWD, true)
    local calm = is_in_turn and crowded or send(worker, test_request, MANY, false)
    lines[i] = (is_ours(worker, first) and "ours," or "stock,") .. calm .. "," .. crowded
  end
  return table.concat(lines, "\n")
end

function _M.start(seed)
  fake.start()
  headers_by_text = {}
  math.randomseed(seed)
end

return _M
