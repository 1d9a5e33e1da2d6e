-- Questions for an operator, and the calls that wait for them.
--
-- `waiting:CALLER` is a hash of one caller's calls, and the set `waiting` names the callers that have one.

local WAITING = P .. 'waiting'
local MOST_WAITING = 100

-- Each as its body and its question's two times. Those that are overdue are deleted on the way.
local function waiting_calls_of(caller)
  local key = WAITING .. ':' .. caller
  local stored = call('HGETALL', key)
  local live = {}
  for i = 1, #stored, 2 do
    local its_owner, body, asked_at, ends_at = unpack(cjson.decode(stored[i + 1]))
    if tonumber(ends_at) <= now then
      call('HDEL', key, stored[i])
    elseif (tonumber(call('ZSCORE', OWNERS, its_owner)) or 0) >= now then
      live[#live + 1] = {body, asked_at, ends_at}
    end
  end
  if call('EXISTS', key) == 0 then call('SREM', WAITING, caller) end
  return live
end

function operations.begin_wait()
  local key = P .. 'q:' .. args.question.key
  local asked = call('HMGET', key, 'asked_at', 'until')
  local is_first = not asked[1] or tonumber(asked[2]) + QUESTION_KEPT <= now
  if is_first then asked = {exact(args.question.asked_at), exact(args.question['until'])} end
  local ends_at = tonumber(asked[2])
  if ends_at <= now or #waiting_calls_of(args.caller) >= MOST_WAITING then return {} end
  if is_first then
    call('HSET', key, 'asked_at', asked[1], 'until', asked[2])
    expire(key, ends_at + QUESTION_KEPT)
  end
  local callers_key = WAITING .. ':' .. args.caller
  call('HSET', callers_key, args.id, cjson.encode({owner, ARGV[2], asked[1], asked[2]}))
  expire(callers_key, ends_at + QUESTION_KEPT)
  call('SADD', WAITING, args.caller)
  return {asked[1], asked[2], is_first and 1 or 0}
end

function operations.end_wait()
  local key = WAITING .. ':' .. args.caller
  call('HDEL', key, args.id)
  if call('EXISTS', key) == 0 then call('SREM', WAITING, args.caller) end
end

function operations.waiting_calls()
  local all = {}
  for _, caller in ipairs(call('SMEMBERS', WAITING)) do
    for _, each in ipairs(waiting_calls_of(caller)) do all[#all + 1] = each end
  end
  return all
end
