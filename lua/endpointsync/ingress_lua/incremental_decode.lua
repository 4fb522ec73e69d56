-- Decodes the ingress controller's JSON array of backends one backend at a time. The controller
-- sends all backends, often megabytes, to change one, and decoding that in one go blocks the
-- worker's requests. Here a backend whose text is the same as in the last array is not decoded
-- again. It comes back as the very same table, so the caller can tell by identity what has changed.
local cjson = require("cjson.safe")
local ffi = require("ffi")

ffi.cdef([[int endpointsync_memcmp(const void *a, const void *b, size_t size) asm("memcmp");]])

local QUOTE, BACKSLASH, OPEN, CLOSE, COMMA = ('"\\{},'):byte(1, 5)

local last_text, last_pieces = "", {}

local _M = {}

-- The length of the JSON object that starts at `from`, or nil if it never ends.
local function measure(text, from)
  local depth, in_string, escaped = 0, false, false
  for at = from, #text do
    local byte = text:byte(at)
    if escaped then
      escaped = false
    elseif in_string then
      in_string, escaped = byte ~= QUOTE, byte == BACKSLASH
    elseif byte == QUOTE then
      in_string = true
    elseif byte == OPEN then
      depth = depth + 1
    elseif byte == CLOSE then
      depth = depth - 1
      if depth == 0 then
        return at - from + 1
      end
    end
  end
end

local function read_piece(text, from, size)
  local backend = size and cjson.decode(text:sub(from, from + size - 1))
  return backend and { size = size, backend = backend }
end

-- Decodes the backend that starts at `from`. Most end where the next '{"name":' begins, and if the
-- text up to there decodes, the guess was right. Otherwise the slow `measure` finds the end.
local function read_next(text, from)
  local guess = text:find('},{"name":"', from, true)
  return read_piece(text, from, guess and guess - from + 1)
    or read_piece(text, from, measure(text, from))
end

local function is_unchanged(piece, text, from)
  return piece and from + piece.size - 1 <= #text and ffi.C.endpointsync_memcmp(
    ffi.cast("const char *", text) + (from - 1),
    ffi.cast("const char *", last_text) + (piece.from - 1), piece.size) == 0
end

function _M.forget()
  last_text, last_pieces = "", {}
end

-- Returns the decoded backends. Returns nil unless the text is a valid array laid out as the
-- controller does it, without spaces and with each name first. `between` is called after each
-- backend, and may yield.
function _M.decode(text, between)
  local known = last_pieces
  local backends, pieces, from = {}, {}, 2
  -- The loop moves each piece's offset to the new text. If it stops halfway, the offsets fit
  -- neither text, so the pieces are kept only after a success.
  last_pieces = {}
  if text:sub(1, 1) ~= "[" then
    return nil
  end
  repeat
    local name = text:match('^{"name":"([^"]*)"', from)
    if not name then
      return nil
    end
    local piece = known[name]
    known[name] = nil
    if not is_unchanged(piece, text, from) then
      piece = read_next(text, from)
      if not piece then
        return nil
      end
    end
    piece.from, pieces[name], backends[#backends + 1] = from, piece, piece.backend
    from = from + piece.size + 1
    between()
  until text:byte(from - 1) ~= COMMA
  if not text:find("^%]%s*$", from - 1) then
    return nil
  end
  last_text, last_pieces = text, pieces
  return backends
end

return _M
