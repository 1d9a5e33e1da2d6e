-- The ledger in Redis. The files of this folder are joined into one script, in the order that redis_link.py gives.
-- Each run of it is one operation of ledger/contract.py, and is atomic.
--
-- ARGV: the operation, its arguments as JSON, a time to use in place of the server's (tests), the proxy's name,
-- this operation's number, the number of its last write that was answered, and then any binary values.
--
-- A record carries its expiry, so that both stores agree on what exists. The key's own expiry only frees the memory.
--
-- redis_link.py defines FORMAT, in a line before these.

local P = 'loopfuse:'
local NEVER = 1e11
local QUESTION_KEPT = 35 * 86400
local FIRST_BINARY = 7  -- in ARGV

local call = redis.call
local stored_format = call('GET', P .. 'format')
local format_found = tonumber(stored_format or 0)  -- 0 for an empty ledger
if not format_found or format_found > FORMAT then return redis.error_reply('NEWERFORMAT ' .. stored_format) end

local args = cjson.decode(ARGV[2])
local time = call('TIME')
local server_now = time[1] + time[2] / 1e6
local now = tonumber(ARGV[3]) or server_now
local owner = ARGV[4]
local PROXY = P .. 'p:' .. owner  -- a hash of what this proxy has written
local PROXY_KEPT = 30 * 86400

local operations = {}

-- Lua's own way to write a number keeps only 14 digits.
local function int(number) return string.format('%.0f', number) end
local function real(number) return string.format('%.6f', number) end
local function exact(number) return string.format('%.17g', number) end

local function given(value) return value ~= cjson.null and value or nil end

-- A full server may evict any key that has an expiry, and managed ones do so by default. So keys that hold money have
-- none: the sorted set `due` says when `purge` should delete each. They are accounts and their index, holds, leases,
-- proxies' own hashes, and sheets.
local DUE = P .. 'due'
local HOLDS_MONEY = {a = true, ['in'] = true, h = true, owners = true, p = true, g = true}

local function holds_money(key) return HOLDS_MONEY[string.match(key, '%a+', #P + 1)] end

local function by_server_clock(at) return at + (server_now - now) end

local function expire(key, at)
  if holds_money(key) then
    if at >= NEVER then call('ZREM', DUE, key) else call('ZADD', DUE, real(by_server_clock(at)), key) end
  elseif at >= NEVER then
    call('PERSIST', key)
  else
    call('PEXPIRE', key, int(math.max(1, (at - now) * 1000)))
  end
end

local function expires_before(key, at)
  if holds_money(key) then return (tonumber(call('ZSCORE', DUE, key)) or math.huge) < by_server_clock(at) end
  local left = call('PTTL', key)
  return left >= 0 and left < (at - now) * 1000
end

local function expire_no_sooner(key, at, is_new)
  if is_new or expires_before(key, at) then expire(key, at) end
end

local function delete(key)
  call('DEL', key)
  call('ZREM', DUE, key)
end

local function add_to_index(key, score, member, expires_at)
  local is_new = call('EXISTS', key) == 0
  call('ZADD', key, score, member)
  expire_no_sooner(key, expires_at, is_new)
end
