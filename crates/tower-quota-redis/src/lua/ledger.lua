-- One shard of a ledger. KEYS[1] has a member for each caller: its key (16 bytes), its last day (4) and its
-- note. KEYS[2] lists the days, and KEYS[3] has the number of each writer's last call. KEYS[4] has
-- the end of each span from which usage was lost, with its start as the score. Then come the days' own sets, where a
-- member is a key and a column (4 bytes) and its score the amount.
-- Usage has no TTL, so a server that evicts by expiry leaves it alone. A book that only lists callers has one.

local call = redis.call

---@param key string
---@return string?
local function caller(key)
  return call('ZRANGEBYLEX', KEYS[1], '[' .. key, '(' .. key .. '\255', 'LIMIT', '0', '1')[1]
end

-- Drops some of the day ARGV[2], with the callers whose last day it is.
if ARGV[1] == 'drop' then
  local members = call('ZPOPMIN', KEYS[5], ARGV[3])
  for index = 1, #members, 2 do
    local held = caller(string.sub(members[index], 1, 16))
    if held and #members[index] == 20 and string.sub(held, 17, 20) == ARGV[2] then call('ZREM', KEYS[1], held) end
  end
  if #members == 0 then call('ZREM', KEYS[2], ARGV[2]) end
  return #members
end

-- A call whose number is not above its writer's last only replaces notes. `confirmed` is the last number that the
-- writer knows to have arrived, or 0. Numbers are close to the microseconds of UTC.
local writer, number, confirmed, most, overflow, life = unpack(ARGV, 1, 6)
local last = tonumber(call('ZSCORE', KEYS[3], writer))
if (last or 0) < tonumber(confirmed) then
  last = last or tonumber(call('ZREVRANGEBYSCORE', KEYS[3], '(' .. confirmed, '-inf', 'WITHSCORES', 'LIMIT', '0', '1')[2])
  call('ZADD', KEYS[4], string.format('%d', last or 0), confirmed)
end
-- A server that is out of memory refuses a call whole, at its first write.
local is_new = call('ZADD', KEYS[3], 'GT', 'CH', number, writer) == 1 and number ~= '0'
call('ZREMRANGEBYSCORE', KEYS[3], '-inf', string.format('(%d', (call('TIME')[1] - 7 * 86400) * 1000000))

-- Each row's answer is empty, or `!` if it went to the overflow, or `=` and the note to merge it with.
local answers, is_listed = {}, {}
for first = 7, #ARGV, 6 do
  local place, day, member, amount, expected, note = unpack(ARGV, first, first + 5)
  local set, key, column, answer = KEYS[tonumber(place)], string.sub(member, 1, 16), string.sub(member, 17), ''
  is_listed[day] = is_listed[day] or call('ZADD', KEYS[2], '0', day)
  local held = note ~= '' and caller(key)
  if held then
    local kept = string.sub(held, 21)
    if kept ~= expected then note, answer = kept, '=' .. kept end
    local is_later = struct.unpack('>I4', day) > struct.unpack('>I4', held, 17)
    local next_held = key .. (is_later and day or string.sub(held, 17, 20)) .. note
    if next_held ~= held then
      call('ZREM', KEYS[1], held)
      call('ZADD', KEYS[1], '0', next_held)
    end
  elseif note ~= '' and is_new then
    if tonumber(call('ZINCRBY', set, '1', 'new')) > tonumber(most) then
      member, answer = overflow .. column, '!'
    else
      call('ZADD', KEYS[1], '0', key .. day .. note)
    end
  end
  if is_new and struct.unpack('>I4', column) < 2 then
    call('ZINCRBY', set, amount, member)
  elseif is_new then
    call('ZADD', set, 'GT', amount, member)
  end
  answers[#answers + 1] = answer
end
if life ~= '0' then
  for _, key in ipairs(KEYS) do call('EXPIRE', key, life) end
end
return answers
