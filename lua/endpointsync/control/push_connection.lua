-- Serves a long-lived connection over which the sidecar sends small updates of pod addresses
-- (*pushes*), because a new connection would cost more than such a push does. Each push is four hex
-- digits of length and a body. Each reply is one line of text, with a status and a body.
--
-- The connection is closed when the ingress controller updates nginx's backends (a *post*). That is
-- how the sidecar learns at once that it must compare its addresses with the controller's.
local store = require("cjson.endpointsync.shared.store")

local IDLE_MS = 3600 * 1000 -- long, because nginx logs a time-out as an error
local CHECK_SECONDS = 0.1
local MOST_PUSHES = 1000 -- to nginx this is one request, whose memory it frees at the end

local function serve(socket, push)
  for _ = 1, MOST_PUSHES do
    local length = tonumber((socket:receive(4) or ""):match("^%x+$") or "0", 16)
    local body = length > 0 and socket:receive(length)
    if not body or ngx.worker.exiting() then
      return -- after a reload, the new workers may have another dict than this one
    end
    local status, reply = push(body)
    socket:send(status .. " " .. reply .. "\n")
  end
end

local function until_post_or_exit()
  local posts = store.counter("posts")
  repeat
    ngx.sleep(CHECK_SECONDS)
  until ngx.worker.exiting() or store.counter("posts") ~= posts
end

-- Takes the request's raw socket, and a function that applies one push. Returns when the connection
-- is to be closed.
return function(socket, push)
  socket:settimeout(IDLE_MS)
  socket:send("HTTP/1.1 101 Switching Protocols\r\n\r\n")
  local serving = ngx.thread.spawn(serve, socket, push)
  local waiting = ngx.thread.spawn(until_post_or_exit)
  ngx.thread.wait(serving, waiting)
  ngx.thread.kill(serving)
  ngx.thread.kill(waiting)
end
