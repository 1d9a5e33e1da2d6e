-- The end of the script that fills a ledger from an export: see redis_import.py. It takes rows of export_rows.py.
--
-- Here FORMAT is that of an unfinished import. The key `import` names the one import that may write.

local IMPORT = P .. 'import'

function operations.begin_import()
  call('SET', IMPORT, owner)
  call('SET', P .. 'format', FORMAT)
  return format_found
end

function operations.end_import()
  call('DEL', IMPORT, P .. 'format')  -- first, as a full server lets a script run that begins by deleting
  if given(args) then call('SET', P .. 'format', args) end
end

function operations.delete_keys()
  for _, key in ipairs(args) do delete(P .. key) end
end

local function importer(write_row)
  return function()
    for i, row in ipairs(args) do write_row(row, i) end
  end
end

local function write_account(row)
  local b = {nanousd = row.nanousd, tokens = row.tokens, steps = row.steps, held_nanousd = 0, held_tokens = 0, holds = 0,
    expires_at = row.expires_at}
  save_balance(row.name, b)
  index_account(row.name, b)
end

operations.import_accounts = importer(write_account)

-- The binary values are its body and parts, each thread's body and prompt, and then its calls' records.
function operations.import_conversation()
  local c = args.conversation
  local key = P .. 'c:' .. c.id
  if call('EXISTS', key) == 1 then return end  -- an export of Redis may have it twice
  for _, account in ipairs(args.accounts) do
    write_account(account)
    own(c.id, account.name)
  end
  start_conversation(c, ARGV[FIRST_BINARY])
  call('ZADD', P .. 'o:' .. c.opening, real(c.started_at), c.id)
  call('HSET', key, 'parts', ARGV[FIRST_BINARY + 1])
  set_status(key, args.status_moment, c.status)
  local at = FIRST_BINARY + 2
  for _, t in ipairs(args.threads) do
    save_thread(c.id, t, ARGV[at], ARGV[at + 1])
    at = at + 2
  end
  for i = at, #ARGV do call('RPUSH', P .. 'calls:' .. c.id, ARGV[i]) end
end

operations.import_marks = importer(function(mark)
  local entry = mark.conversation .. '/' .. mark.thread .. ' ' .. int(mark.uses) .. ' ' .. real(mark.expires_at)
  add_to_index(P .. 'm:' .. mark.key, exact(mark.is_taken and mark.at - TAKEN or mark.at), entry, mark.expires_at)
end)

operations.import_open_calls = importer(function(row, i)
  keep_open_calls({scope = row.scope, expires_at = row.expires_at, entries = {}}, row.place, ARGV[FIRST_BINARY + i - 1])
end)

operations.import_listed = importer(function(row)
  add_to_index(P .. 'oci:' .. row.key, real(row.expires_at), row.value, row.expires_at)
end)

operations.import_counters = importer(function(row)
  call('HSET', P .. 't:' .. row.key, 'count', int(row.count), 'expires_at', real(row.expires_at))
  expire(P .. 't:' .. row.key, row.expires_at)
end)

operations.import_questions = importer(function(row)
  call('HSET', P .. 'q:' .. row.key, 'asked_at', exact(row.asked_at), 'until', exact(row['until']))
  expire(P .. 'q:' .. row.key, row['until'] + QUESTION_KEPT)
end)

-- The arguments are the sheets' expiries. The rows, of which there may be millions, come as MessagePack.
function operations.import_sums()
  for _, row in ipairs(cmsgpack.unpack(ARGV[FIRST_BINARY])) do
    local sheet, name, figures = row[1], row[2], row[3]
    if call('HSETNX', sheet_key(sheet), name, cmsgpack.pack(figures)) == 0 then add_to_row(sheet, name, figures) end
  end
  for sheet, expires_at in pairs(args) do expire(sheet_key(sheet), expires_at) end
end

local function keep_as_lost(row)
  local h = {accounts = row.accounts, nanousd = row.nanousd, tokens = row.tokens, day = row.day, output_tokens = 0,
    lost_nanousd = row.nanousd, lost_tokens = row.tokens, group = row.group, step = 0}
  call('SET', P .. 'lost:' .. row.id, pack_hold(h))
  expire(P .. 'lost:' .. row.id, row.expires_at)
end

operations.import_lost_holds = importer(keep_as_lost)

operations.import_open_holds = importer(function(row)
  charge(row, {nanousd = row.nanousd, tokens = row.tokens}, row.nanousd, 0, '')
  keep_as_lost(row)
end)

if ARGV[1] ~= 'begin_import' and call('GET', IMPORT) ~= owner then
  return redis.error_reply('INTERRUPTED another import has taken over, or the server has lost data')
end
return operations[ARGV[1]]() or 0
