-- The ledger in Redis. Each call runs one operation of ledger/contract.py, atomically.
-- ARGV: the operation, its arguments as JSON, a time to use in place of the server's (tests), the proxy's name,
-- this operation's number, the number of its last write that was answered, then binary values.
-- Every record carries its expiry, so that both stores agree on what exists; the key's own expiry frees the memory.

local NEVER, P = 1e11, 'loopfuse:'
local LEASE, LOST_KEPT, PARTS_ALONE, MARKS_READ, OPEN_CALLS_READ, THREADS_READ = 30, 86400, 2, 8, 200, 2000
local ACCOUNTS_READ, FIGURES, GROUPS_KEPT = 100, 17, 430 * 86400
local INDEXES = {'recent', 'spend', 'expiry', 'burn'}  -- of conversations. Only formats 1 and 2 added to the last
local call, args = redis.call, cjson.decode(ARGV[2])
local now, owner, number, answered = tonumber(ARGV[3]), ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
if not now then
  local time = call('TIME')
  now = time[1] + time[2] / 1e6
end

local function int(number) return string.format('%.0f', number) end
local function real(number) return string.format('%.6f', number) end
local function exact(number) return string.format('%.17g', number) end
local function given(value) return value ~= cjson.null and value or nil end

local function expire(key, at)
  if at >= NEVER then call('PERSIST', key) else call('PEXPIRE', key, int(math.max(1, (at - now) * 1000))) end
end

local function expire_no_sooner(key, at, is_new)
  local left = call('PTTL', key)
  if is_new or (left >= 0 and left < (at - now) * 1000) then expire(key, at) end
end

local function add_to_index(key, score, member, expires_at)
  local is_new = call('EXISTS', key) == 0
  call('ZADD', key, score, member)
  expire_no_sooner(key, expires_at, is_new)
end

-- Accounts: nanousd, tokens, steps, held nanousd, held tokens, holds, expiry.

local function balance(account)
  local packed = call('GET', P .. 'a:' .. account)
  local b = packed and {struct.unpack('<ddddddd', packed)}
  if b and (b[7] > now or b[6] > 0) then return b end
  return {0, 0, 0, 0, 0, 0, 0}
end

local function save_balance(account, b)
  local key = P .. 'a:' .. account
  call('SET', key, struct.pack('<ddddddd', unpack(b, 1, 7)))
  expire(key, b[6] > 0 and math.max(b[7], now + 7 * 86400) or b[7])
end

-- A budget's accounts, by their spend.
local function index_account(account, b)
  local prefix = string.match(account, '^b/.*/')
  if prefix then add_to_index(P .. 'in:' .. prefix, int(b[1]), account, b[7]) end
end

local function shown(b) return {unpack(b, 1, 6)} end

local function output_room(r, limit, b)
  if given(limit.max_steps) and b[3] + b[6] >= limit.max_steps then return -1 end
  if given(limit.max_holds) and b[6] >= limit.max_holds then return -1 end
  local room = r.most
  for _, kind in ipairs({
    {limit.max_nanousd, b[1] + b[4], r.input_nanousd, r.nanousd_per_token},
    {limit.max_tokens, b[2] + b[5], r.input_tokens, r.choices},
  }) do
    local cap, used, fixed, each = unpack(kind)
    if given(cap) and (fixed > 0 or each > 0) then
      local free = cap - used
      if free < fixed then return -1 end
      if each > 0 then
        room = math.min(room, math.floor((free - fixed) / each))
        if limit.parts > 0 then
          local parts = (b[6] > 0 or r.has_waiters) and limit.parts or PARTS_ALONE
          room = math.min(room, math.max(r.least, math.floor((math.floor(free / parts) - fixed) / each)))
        end
      end
    end
  end
  return room
end

-- Conversations: a hash. `body` is the proxy's own encoding; the other fields are those that scripts need.

local function conversation(id)
  local c = call('HMGET', P .. 'c:' .. id, 'body', 'expires_at', 'last_at', 'status', 'halted', 'granted', 'resumes', 'state')
  if c[1] and tonumber(c[2]) > now then return c end
end

local function conversation_reply(c) return {c[1], c[4], c[5] or 0, c[6] or 0, c[7] or 0, c[8] or ''} end

local function save_conversation(c, body)
  local key = P .. 'c:' .. c.id
  call('HSET', key, 'body', body, 'expires_at', real(c.expires_at), 'last_at', real(c.last_at), 'agent', c.agent,
    'tags', c.tags, 'label', string.lower(c.label), 'started_at', real(c.started_at))
  if c.would_stop then call('HSET', key, 'would_stop', 1) end
  call('HSETNX', key, 'status', 'running')
  expire(key, c.expires_at)
end

local function index_conversation(c, nanousd)
  for name, score in pairs({recent = real(c.last_at), spend = int(nanousd), expiry = real(c.expires_at)}) do
    add_to_index(P .. 'by:' .. name, score, c.id, c.expires_at)
  end
end

-- Threads: a hash each, and a sorted set of their ids for each conversation.

local function thread(id, thread_id)
  local t = call('HMGET', P .. 'th:' .. id .. '/' .. thread_id, 'body', 'prompt', 'expires_at', 'as_of')
  if t[1] and tonumber(t[3]) > now then return t end
end

-- Open calls: for each scope, a hash of them by thread, and a sorted set of their expiry.

local function close_calls(scope, ...)
  call('HDEL', P .. 'oc:' .. scope, ...)
  call('ZREM', P .. 'oce:' .. scope, ...)
end

local function open_calls(scope)
  local threads = call('ZREVRANGEBYSCORE', P .. 'oce:' .. scope, '+inf', '(' .. real(now), 'LIMIT', 0, OPEN_CALLS_READ)
  return #threads > 0 and call('HMGET', P .. 'oc:' .. scope, unpack(threads)) or {}
end

-- Marks: a sorted set of "conversation[/thread] uses expiry", scored by time, less TAKEN once a request has continued it.

local TAKEN = 4e9

local function read_marks(key, within)
  local marks, entries = {}, call('ZREVRANGE', key, 0, 8 * MARKS_READ - 1, 'WITHSCORES')
  for i = 1, #entries, 2 do
    local place, uses, expires_at = string.match(entries[i], '(%S*) (%S+) (%S+)')
    local id, thread_id = string.match(place, '([^/]*)/?(.*)')
    local c = tonumber(expires_at) > now and (not within or id == within) and conversation(id)
    if c then
      marks[#marks + 1] = {entry = entries[i], score = tonumber(entries[i + 1]), place = place, uses = tonumber(uses),
        expires_at = expires_at, id = id, thread = thread_id == '' and 'main' or thread_id, c = c}
      if #marks == MARKS_READ then break end
    end
  end
  return marks
end

local function is_shared(marks)
  for _, mark in ipairs(marks) do
    if mark.id ~= marks[1].id then return true end
  end
end

-- As choose_mark in runs/conversation.py.
local function choose_mark(probe, marks)
  local first, several_untaken
  for _, mark in ipairs(marks) do
    if (probe.max_uses == 0 or mark.uses < probe.max_uses) and (not probe.only_running or mark.c[4] == 'running')
      and (probe.active_within == 0 or tonumber(mark.c[3]) >= now - probe.active_within) then
      first = first or mark
      several_untaken = several_untaken or (mark.score > 0 and mark.id ~= first.id)
    end
  end
  if not first or probe.if_shared == 'any' or not is_shared(marks) then return first end
  if first.score > 0 and probe.if_shared == 'untaken' and not several_untaken then return first end
end

local function take_first(probes, within)
  for index, probe in ipairs(probes) do
    local key = P .. 'm:' .. probe.key
    local marks = read_marks(key, within)
    if #marks > 0 and probe.unless_shared ~= '' and is_shared(read_marks(P .. 'm:' .. probe.unless_shared, within)) then
      marks = {}
    end
    local mark = choose_mark(probe, marks)
    if mark then
      local score = mark.score < 0 and mark.score or mark.score - TAKEN
      call('ZADD', key, real(score), mark.place .. ' ' .. int(mark.uses + 1) .. ' ' .. mark.expires_at)
      call('ZREM', key, mark.entry)
      return mark, index - 1
    end
    if #marks > 0 and probe.is_decisive then break end
  end
  return nil, -1
end

local function leave_mark(mark, id)
  local key = P .. 'm:' .. mark.key
  if mark.is_only then call('DEL', key) end
  local newest = call('ZREVRANGE', key, 0, 0, 'WITHSCORES')[2]
  local entry = id .. '/' .. mark.thread .. ' 0 ' .. real(mark.expires_at)
  call('ZADD', key, real(math.max(now, (tonumber(newest) or 0) + 2e-6)), entry)
  if newest then call('ZREMRANGEBYRANK', key, 0, -10001) end
  expire_no_sooner(key, mark.expires_at, not newest)
end

local function has_twin(c, since)
  for _, id in ipairs(call('ZREVRANGE', P .. 'o:' .. c.opening, 0, 999)) do
    local twin = id ~= c.id and conversation(id)
    local is_healthy = twin and (twin[4] == 'running' or twin[4] == 'finished')
    if is_healthy and (tonumber(twin[3]) >= since or balance(id)[6] > 0) then return true end
  end
end

local function count(counter)
  local key = P .. 't:' .. counter.key
  local t = call('HMGET', key, 'count', 'expires_at')
  local number, expires_at = 1, now + counter.seconds
  if t[1] and tonumber(t[2]) > now then number, expires_at = t[1] + 1, tonumber(t[2]) end
  call('HSET', key, 'count', number, 'expires_at', real(expires_at))
  expire(key, expires_at)
  return {number, real(expires_at)}
end

-- Groups: a hash for each period, of their figures as a MessagePack array.

local function add_to_group(period, name, changes)
  local key = P .. 'g:' .. period
  local packed = call('HGET', key, name)
  local figures = packed and cmsgpack.unpack(packed) or {}
  for i = 1, FIGURES do figures[i] = (figures[i] or 0) + (changes[i] or 0) end
  call('HSET', key, name, cmsgpack.pack(figures))
  if not packed and call('TTL', key) < 0 then expire(key, now + GROUPS_KEPT) end
end

-- Overrides: a key each, and a sorted set of their names.

local function overrides(names)
  local found = {}
  for _, name in ipairs(names) do
    local nanousd = call('GET', P .. 'ov:' .. name)
    if nanousd then found[#found + 1] = {name, nanousd} end
  end
  return found
end

local function remove_override(name)
  call('DEL', P .. 'ov:' .. name)
  call('ZREM', P .. 'overridden', name)
end

-- Holds: one hash for each proxy. A proxy's lease is its score in `owners`.

local OWNERS, PROXY, KEPT = P .. 'owners', P .. 'p:' .. owner, 30 * 86400

local function renew()
  call('ZADD', OWNERS, real(now + LEASE), owner)
  expire(OWNERS, now + KEPT)
end

local function add(account, changes)
  local b = balance(account)
  if b[7] == 0 then return end
  for i, change in ipairs(changes) do b[i] = math.max(0, b[i] + change) end
  save_balance(account, b)
  index_account(account, b)
end

-- A hold: accounts, nanousd, tokens, period, total, output tokens, the nanousd and tokens to charge if it is lost, and
-- its group if it has tags.

local function charge(h, nanousd, estimated, tokens, steps, without_steps, holds)
  for _, account in ipairs(h[1]) do
    add(account, {nanousd, tokens, account == without_steps and 0 or steps, holds * h[2], holds * h[3], holds})
  end
  if nanousd ~= 0 then call('HINCRBY', P .. 'sum:' .. h[4], h[5], int(nanousd)) end
  if estimated ~= 0 then call('HINCRBY', P .. 'sum:' .. h[4], string.gsub(h[5], 'nanousd$', '') .. 'estimated', int(estimated)) end
  if (h[9] or '') ~= '' and (nanousd ~= 0 or estimated ~= 0) then
    add_to_group(h[4], h[9], {nanousd, estimated})
    add_to_group(string.sub(h[4], 1, 7), h[9], {nanousd, estimated})
  end
end

local function held(owner, id)
  local packed = call('HGET', P .. 'h:' .. owner, id)
  return packed and cmsgpack.unpack(packed)
end

local function lose(owner, id)
  local h = held(owner, id)
  h[7], h[8] = h[7] or h[2], h[8] or h[3]
  charge(h, h[7], h[7], h[8], 0, '', -1)
  call('HDEL', P .. 'h:' .. owner, id)
  call('SET', P .. 'lost:' .. id, cmsgpack.pack(h), 'EX', LOST_KEPT)
  return h[7]
end

-- All the estimates that this proxy has charged. A running total, so that one lost answer leaves none unreported.
local function estimated(heard, charged)
  local total = math.max(heard, tonumber(call('HGET', PROXY, 'estimated')) or 0) + charged
  if charged > 0 then call('HSET', PROXY, 'estimated', int(total)) end
  return total
end

local operations = {}

function operations.find()
  local within = args.is_named and args.new.id
  local mark, matched = take_first(args.probes, within)
  local is_continued = mark or args.is_thread_named
  if not mark then
    local calls = args.reads_open_calls and open_calls(args.scope) or {}
    if #calls > 0 or args.is_tentative then return {calls} end
    mark, matched = take_first(args.last_probes, within)
    if mark then matched = matched + #args.probes end
  end
  local id = mark and mark.id or args.new.id
  local c = mark and mark.c or conversation(id)
  if not c then
    call('DEL', P .. 'c:' .. id)
    save_conversation(args.new, ARGV[7])
    index_conversation(args.new, 0)
    add_to_index(P .. 'o:' .. args.new.opening, real(now), id, now + 86400)
    call('ZREMRANGEBYRANK', P .. 'o:' .. args.new.opening, 0, -1001)
  end
  local thread_id = mark and not args.is_thread_named and mark.thread or args.thread
  local t = thread(id, thread_id) or {''}
  if is_continued then close_calls(args.scope, id .. '/' .. thread_id) end
  local accounts, balances, counts = {id}, {}, {}
  for _, suffix in ipairs(args.suffixes) do accounts[#accounts + 1] = id .. suffix end
  for _, account in ipairs(args.accounts) do accounts[#accounts + 1] = account end
  if thread_id ~= 'main' then accounts[#accounts + 1] = id .. '/t/' .. thread_id end
  for i, account in ipairs(accounts) do balances[i] = {account, shown(balance(account))} end
  for i, counter in ipairs(args.counters) do
    counts[i] = not (c and counter.only_if_new) and count(counter) or {0, real(now)}
  end
  return {c and conversation_reply(c) or {}, balances, matched, counts, call('SISMEMBER', P .. 'paused', args.new.agent),
    thread_id, {t[1], t[2] or ''}, mark and mark.score < 0 and 1 or 0, overrides(args.overrides)}
end

function operations.hold()
  local r, balances = args, {}
  local function answer(granted, blocked_by, halted)
    for i, limit in ipairs(r.limits) do balances[i] = {limit.account, shown(balances[i])} end
    return {granted, balances, blocked_by, halted, call('ZCOUNT', OWNERS, '(' .. real(now), '+inf') - 1}
  end
  for i, limit in ipairs(r.limits) do balances[i] = balance(limit.account) end
  local key = P .. 'h:' .. owner
  local repeated = call('HGET', key, r.id)
  if repeated then return answer(cmsgpack.unpack(repeated)[6], '', 0) end
  if call('HGET', P .. 'c:' .. r.conversation, 'halted') == '1' then return answer(-1, '', 1) end
  local granted, tightest = r.most, ''
  for i, limit in ipairs(r.limits) do
    local room = output_room(r, limit, balances[i])
    if room < (limit.parts > 0 and r.least or granted) then return answer(-1, limit.account, 0) end
    if room < granted then granted, tightest = room, limit.account end
  end
  local nanousd, tokens, accounts = r.input_nanousd + granted * r.nanousd_per_token, r.input_tokens + granted * r.choices, {}
  for i, limit in ipairs(r.limits) do
    local b, is_new = balances[i], balances[i][7] == 0
    b[4], b[5], b[6], b[7] = b[4] + nanousd, b[5] + tokens, b[6] + 1, limit.expires_at
    save_balance(limit.account, b)
    if is_new then index_account(limit.account, b) end
    accounts[i] = limit.account
  end
  local lost = given(r.if_lost) or {nanousd, tokens}
  call('HSET', key, r.id, cmsgpack.pack({accounts, nanousd, tokens, r.total[1], r.total[2], granted,
    math.min(nanousd, lost[1]), math.min(tokens, lost[2]), r.tagged}))
  expire(key, now + KEPT)
  renew()
  return answer(granted, tightest, 0)
end

function operations.settle()
  local s = args
  local estimated = s.is_estimated and s.nanousd or 0
  local h, lost = held(owner, s.hold), call('GET', P .. 'lost:' .. s.hold)
  if lost then call('DEL', P .. 'lost:' .. s.hold) end
  if h then
    call('HDEL', P .. 'h:' .. owner, s.hold)
    charge(h, s.nanousd, estimated, s.tokens, s.steps, s.without_steps, -1)
  elseif lost then
    h = cmsgpack.unpack(lost)
    charge(h, s.nanousd - h[7], estimated - h[7], s.tokens - h[8], s.steps, s.without_steps, 0)
  end
  return h and 1
end

function operations.amend()
  local a = args
  local h = held(owner, a.hold)
  if not h then return 0 end
  for i, account in ipairs(h[1]) do
    if account == a.leaves then add(table.remove(h[1], i), {0, 0, 0, -h[2], -h[3], -1}) end
  end
  h[7], h[8] = unpack(a.lost)
  call('HSET', P .. 'h:' .. owner, a.hold, cmsgpack.pack(h))
  return 1
end

function operations.save()
  local body, state, thread_body, prompt, calls = unpack(ARGV, 7, 11)
  local c, t, place = given(args.conversation), given(args.thread), args.id .. '/' .. args.thread_id
  local stored, thread_key = thread(args.id, args.thread_id), P .. 'th:' .. place
  local is_current = not (t and stored) or t.as_of >= tonumber(stored[4])
  if t and is_current then
    if not stored then call('DEL', thread_key) end
    call('HSET', thread_key, 'body', thread_body, 'expires_at', real(c.expires_at), 'as_of', exact(t.as_of))
    expire(thread_key, c.expires_at)
    local index = P .. 'ths:' .. args.id
    local place_in_order = call('ZSCORE', index, t.id) or call('ZCARD', index)
    if tonumber(place_in_order) < THREADS_READ then add_to_index(index, place_in_order, t.id, c.expires_at) end
  end
  if prompt ~= '' and is_current and (t or stored) then call('HSET', thread_key, 'prompt', prompt) end
  if c then
    local key = P .. 'c:' .. args.id
    save_conversation(c, body)
    index_conversation(c, balance(c.id)[1])
    if is_current and c.as_of >= (tonumber(call('HGET', key, 'as_of')) or 0) then
      call('HSET', key, 'as_of', exact(c.as_of))
      if c.status ~= '' then call('HSET', key, 'status', c.status) end
      if state ~= '' then call('HSET', key, 'state', state) end
    end
  end
  if calls ~= '' then
    local scope, _, expires_at = unpack(args.open_calls)
    local expired = call('ZRANGEBYSCORE', P .. 'oce:' .. scope, '-inf', real(now), 'LIMIT', 0, 100)
    if #expired > 0 then close_calls(scope, unpack(expired)) end
    call('HSET', P .. 'oc:' .. scope, place, calls)
    expire(P .. 'oc:' .. scope, expires_at)
    add_to_index(P .. 'oce:' .. scope, real(expires_at), place, expires_at)
  end
  if args.unless_twin_since == 0 or not has_twin(c, args.unless_twin_since) then
    for _, mark in ipairs(args.marks) do leave_mark(mark, args.id) end
  end
  args = args.accounts
  return operations.balances()
end

function operations.threads()
  local found = {}
  for _, thread_id in ipairs(call('ZRANGE', P .. 'ths:' .. args, 0, -1)) do
    found[#found + 1] = (thread(args, thread_id) or {})[1]
  end
  return found
end

function operations.upkeep()
  local heard, may_reap, charged = args[1], args[2], 0
  renew()
  expire(PROXY, now + KEPT)
  for _, dead in ipairs(may_reap and call('ZRANGEBYSCORE', OWNERS, '-inf', '(' .. real(now), 'LIMIT', 0, 10) or {}) do
    for _, id in ipairs(call('HKEYS', P .. 'h:' .. dead)) do
      charged = charged + lose(dead, id)
    end
    call('ZREM', OWNERS, dead)
  end
  local expired = call('ZRANGEBYSCORE', P .. 'by:expiry', '-inf', real(now), 'LIMIT', 0, 2000)
  for _, name in ipairs(#expired > 0 and INDEXES or {}) do
    call('ZREM', P .. 'by:' .. name, unpack(expired))
  end
  return estimated(heard, charged)
end

function operations.reconcile()
  local heard, is_open, unknown, charged = args[1], {}, {}, 0
  for _, id in ipairs(args[2]) do
    is_open[id] = true
    if not held(owner, id) and call('EXISTS', P .. 'lost:' .. id) == 0 then unknown[#unknown + 1] = id end
  end
  for _, id in ipairs(call('HKEYS', P .. 'h:' .. owner)) do
    if not is_open[id] then charged = charged + lose(owner, id) end
  end
  call('SET', P .. 'format', args[3], 'NX')
  return {estimated(heard, charged), unknown}
end

function operations.leave() call('ZADD', OWNERS, 'XX', 0, owner) end

function operations.pause() call(args[2] and 'SADD' or 'SREM', P .. 'paused', args[1]) end

function operations.count() return count(args)[1] end

-- Gives microseconds.
function operations.pace()
  local key = P .. 'pace:' .. args.key
  local stored = call('HMGET', key, 'requests', 'tokens')
  local requests, tokens = math.max(now, tonumber(stored[1]) or 0), math.max(now, tonumber(stored[2]) or 0)
  local free, horizon = math.max(requests, tokens), given(args.horizon)
  if not horizon or free - now <= horizon then
    if horizon then requests, tokens = free, free end
    requests, tokens = requests + args.request_seconds, tokens + args.token_seconds
    call('HSET', key, 'requests', real(requests), 'tokens', real(tokens))
    expire(key, math.max(requests, tokens) + 60)
  end
  return math.ceil((free - now) * 1e6)
end

function operations.knows()
  for _, key in ipairs(args) do
    local newest = call('ZREVRANGE', P .. 'm:' .. key, 0, 0)[1]
    if not newest or tonumber(string.match(newest, '%S+$')) <= now then return 0 end
  end
  return 1
end

function operations.balances()
  local balances = {}
  for i, account in ipairs(args) do balances[i] = {account, shown(balance(account))} end
  return balances
end

function operations.accounts()
  args = call('ZREVRANGE', P .. 'in:' .. args, 0, ACCOUNTS_READ - 1)
  return operations.balances()
end

function operations.conversations()
  local found = {}
  for _, id in ipairs(args) do
    local c = conversation(id)
    if c then found[#found + 1] = conversation_reply(c) end
  end
  return found
end

-- Formats 1 and 2 have it only in the body, whose binary fields cmsgpack can't read.
local function label_of_older_format(id)
  return string.lower(string.match(call('HGET', P .. 'c:' .. id, 'body'), '\165label(.-)\167opening') or '')
end

-- One stretch of an index, so that no listing keeps the server from calls for long.
function operations.scan()
  local q, from, found = args[1], args[2], {}
  local ids = call('ZREVRANGE', P .. 'by:' .. q.sort, from, from + args[3] - 1)
  for _, id in ipairs(ids) do
    local c = call('HMGET', P .. 'c:' .. id, 'expires_at', 'last_at', 'status', 'halted', 'agent', 'tags', 'label',
      'started_at', 'resumes', 'would_stop')
    if c[1] and tonumber(c[1]) > now then
      if tonumber(c[2]) >= q.active_since then
        local status = (c[4] == '1' or (c[3] ~= 'running' and c[3] ~= 'finished')) and 'stopped' or c[3]
        local is = {[''] = true, [status] = true, unfinished = c[3] ~= 'finished', resumed = c[3] == 'running' and c[9], would_stop = c[10]}
        local has_text = string.find(id, q.text, 1, true) == 1 or string.find(c[7] or label_of_older_format(id), q.text, 1, true)
        if is[q.status] and has_text and (q.agent == '' or q.agent == c[5]) and string.find(c[6] or '', q.tag, 1, true)
          and tonumber(c[8] or c[2]) < q.started_before then found[#found + 1] = id end
      elseif q.sort == 'recent' then
        return {found, 0}
      end
    end
  end
  return {found, #ids == args[3] and 1 or 0}
end

function operations.halt()
  if not conversation(args) then return 0 end
  call('HSET', P .. 'c:' .. args, 'halted', 1)
  return 1
end

function operations.resume()
  local key = P .. 'c:' .. args[1]
  if not conversation(args[1]) then return 0 end
  call('HSET', key, 'halted', 0, 'status', call('HGET', key, 'status') == 'finished' and 'finished' or 'running')
  call('HINCRBY', key, 'resumes', 1)
  call('HINCRBY', key, 'granted', int(args[2]))
  return 1
end

function operations.record()
  for i, entry in ipairs(args.calls) do
    local key = P .. 'calls:' .. entry[1]
    if call('RPUSH', key, ARGV[6 + i]) > 1000 then call('LPOP', key) end
    expire(key, entry[2])
  end
  for _, total in ipairs(args.totals) do call('HINCRBY', P .. 'sum:' .. total[1], total[2], int(total[3])) end
  for period, expires_at in pairs(args.brief_periods) do expire(P .. 'sum:' .. period, expires_at) end
  for _, group in ipairs(args.groups) do add_to_group(unpack(group)) end
end

-- As one MessagePack array of [name, figures], which the proxy reads far faster than many replies.
function operations.groups()
  local period, cursor, pattern, count = unpack(args)
  local scanned = call('HSCAN', P .. 'g:' .. period, cursor, 'MATCH', pattern, 'COUNT', count)
  local entries = scanned[2]
  for i = 1, #entries, 2 do entries[i] = '\146' .. cmsgpack.pack(entries[i]) end
  return {scanned[1], struct.pack('>BI4', 0xdd, #entries / 2) .. table.concat(entries)}
end

function operations.merge_groups()
  for name, other in pairs(args[2]) do
    local packed = call('HGET', P .. 'g:' .. args[1], name)
    if packed then
      add_to_group(args[1], other, cmsgpack.unpack(packed))
      call('HDEL', P .. 'g:' .. args[1], name)
    end
  end
end

function operations.override()
  if not given(args[2]) then return remove_override(args[1]) end
  call('SET', P .. 'ov:' .. args[1], int(args[2]))
  call('ZADD', P .. 'overridden', 0, args[1])
end

function operations.overrides() return overrides(args) end

-- One stretch of all keys. Gives where the next begins.
function operations.erase()
  local suffix, is_erased = args[2], {}
  for _, id in ipairs(args[1]) do is_erased[id] = true end
  local function belongs(name)
    return is_erased[string.match(name, '^[^/ ]*')] or (suffix ~= '' and string.sub(name, -#suffix) == suffix)
  end
  local scanned = call('SCAN', args[3], 'MATCH', P .. '*', 'COUNT', 500)
  for _, key in ipairs(scanned[2]) do
    local kind, name = string.match(key, '^loopfuse:(%a+):(.*)')
    if kind == 'm' or kind == 'o' or kind == 'oce' then
      for _, entry in ipairs(call('ZRANGE', key, 0, -1)) do
        if belongs(entry) then
          if kind == 'oce' then close_calls(name, entry) else call('ZREM', key, entry) end
        end
      end
    elseif kind == 'lost' then
      for _, account in ipairs(cmsgpack.unpack(call('GET', key))[1]) do
        if belongs(account) then call('DEL', key) end
      end
    elseif kind and belongs(name) then
      if kind == 'ov' then remove_override(name) else call('DEL', key) end
      if kind == 'a' then call('ZREM', P .. 'in:' .. (string.match(name, '^b/.*/') or ''), name) end
      for _, index in ipairs(kind == 'c' and INDEXES or {}) do call('ZREM', P .. 'by:' .. index, name) end
    end
  end
  return scanned[1]
end

-- Each proxy numbers its writes. One that comes after a later one was given up on, and must not run.
-- If an answered one is missing, the server has lost data. Gives the number of the last write to find that.
local function admit(even_if_full)
  local p = call('HMGET', PROXY, 'number', 'loss')
  local last, loss = tonumber(p[1]) or 0, tonumber(p[2]) or 0
  if number <= last then error('overtaken') end
  if last < answered then loss = number end
  -- A full server refuses a script only if its first write could take memory.
  if even_if_full then call('HDEL', PROXY, 'number') end
  call('HSET', PROXY, 'number', int(number), 'loss', int(loss))
  if last == 0 then expire(PROXY, now + KEPT) end
  return loss
end

local READS = {knows = 1, balances = 1, accounts = 1, conversations = 1, threads = 1, scan = 1, groups = 1, overrides = 1}
local EVEN_IF_FULL = {settle = 1, leave = 1, halt = 1, resume = 1, pause = 1, override = 1, erase = 1}
local loss = not READS[ARGV[1]] and admit(EVEN_IF_FULL[ARGV[1]])
return {real(now), operations[ARGV[1]]() or 0, loss}
