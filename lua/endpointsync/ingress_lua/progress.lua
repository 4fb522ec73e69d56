-- Tracks which nginx.conf and which backends this worker runs. A new pod must not get a request
-- before the worker has loaded the rules that were written for that pod, and these times tell when
-- it has.
--
-- The ingress controller writes nginx.conf, signals the master, and sends its backends (a *post*).
-- A post can come while the master still parses the file, and a worker reads a post up to a second
-- later. So each worker keeps `current_at`, the last time at which it was *up to date*: it ran the
-- nginx.conf that was on disk then, and had read the last post.
--
-- Times are seconds of the monotonic clock, which the sidecar shares with nginx.
local clock = require("cjson.endpointsync.shared.clock")
local files = require("cjson.endpointsync.shared.files")
local store = require("cjson.endpointsync.shared.store")

local CONF = files.path("../../nginx.conf")
local HEAD_BYTES = 256 -- the controller's template begins with a checksum of all its inputs

local own_config -- the digest of this worker's nginx.conf; nil if we cannot tell which it was
local loaded_at, current_at
local posts_read = 0

local _M = {}

-- Returns a digest that identifies the nginx.conf on disk. A custom template may lack the checksum,
-- so the file's size and time of writing are part of it.
local function config_on_disk()
  local file = io.open(CONF, "rb")
  local name = file and (file:read(HEAD_BYTES) or "") .. file:seek("end") or ""
  if file then
    file:close()
  end
  return ngx.md5(("%s %.6f"):format(name, files.written_at(CONF)))
end

-- Call it in the master, as it loads a configuration. The new workers inherit these times, and read
-- the last post as they start.
function _M.open()
  loaded_at = clock.ms() / 1000
  local earlier_load_at, config = store.note_load(loaded_at), config_on_disk()
  -- Here ngx.now() is still the moment before the master opened the file. If the controller has
  -- written it again since, we know only that the master has parsed a file that is no older than
  -- that of the workers before.
  if files.written_at(CONF) > ngx.now() + 0.001 then
    current_at = earlier_load_at
  else
    own_config, current_at = config, loaded_at
  end
end

-- Returns when the master loaded this worker's nginx.conf, which was written before that time.
function _M.loaded_at()
  return loaded_at
end

function _M.current_at()
  return current_at
end

-- Records, for the sidecar, when a post came and which nginx.conf was on disk then. Call it when
-- ingress-nginx has accepted a post.
function _M.note_post()
  store.note_accepted_post(clock.ms() / 1000, config_on_disk())
end

-- Runs `poll`, in which ingress-nginx looks for a new post, and then updates `current_at`. `poll`
-- returns whether ingress-nginx has read a post. ingress-nginx reads none if it has refused the
-- last one, or if two have come within one second, and the worker is then not up to date.
function _M.around_poll(poll)
  local began, posts = clock.ms() / 1000, store.counter("posts")
  local has_own_config = config_on_disk() == own_config
  if poll() then
    posts_read = posts
  end
  if has_own_config and posts_read == posts then
    current_at = began
  end
  store.set_current_at(current_at)
end

return _M
