-- One shard of a ledger. KEYS[1] has a member for each caller: its key (16 bytes), its last day (4) and its
-- note. KEYS[2] lists the days, and KEYS[3] has the number of each writer's last call. Then come the
-- days' own sets, where a member is a key and a column (4 bytes) and its score the amount.
-- Nothing here has a TTL, so a server that evicts by expiry leaves it all alone.

local call, pack, operation = redis.call, struct.pack, ARGV[1]
local reply = {}

---@param key string
---@return string?
local function caller(key)
  return call('ZRANGEBYLEX', KEYS[1], '[' .. key, '(' .. key .. '\255', 'LIMIT', '0', '1')[1]
end

---@param bytes string
local function answer(bytes)
  reply[#reply + 1] = pack('>I4', #bytes) .. bytes
end

if operation == 'append' then
  local writer, number, most, overflow = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5]
  -- With no number, it only replaces notes.
  local is_new = number ~= '' and tonumber(call('ZSCORE', KEYS[3], writer) or '0') < tonumber(number)
  -- This is the first write, so a server that is out of memory refuses the call whole.
  local result = redis.pcall('ZADD', KEYS[3], is_new and 'GT' or 'NX', is_new and number or '0', writer)
  if type(result) == 'table' then return string.find(result.err, 'OOM', 1, true) and 'oom' or result end
  local week_ago = (call('TIME')[1] - 7 * 86400) * 1000000
  call('ZREMRANGEBYSCORE', KEYS[3], '-inf', string.format('(%d', week_ago))
  for index = 4, is_new and #KEYS or 0 do call('ZADD', KEYS[2], '0', ARGV[index + 3]) end

  -- Each row's answer is empty, or `!` if it went to the overflow, or `=` and the note to merge it with.
  local rows, place = ARGV[6], 1
  while place <= #rows do
    local set, key, column, amount, expected, note
    set, key, column, amount, expected, note, place = struct.unpack('>I2c16c4Bc0I4c0I4c0', rows, place)
    local day, days_set, said = ARGV[set + 6], KEYS[set + 3], ''
    local held = note ~= '' and caller(key)
    if held then
      local kept = string.sub(held, 21)
      if kept ~= expected then note, said = kept, '=' .. kept end
      local is_later = struct.unpack('>I4', day) > struct.unpack('>I4', held, 17)
      local member = key .. (is_later and day or string.sub(held, 17, 20)) .. note
      if member ~= held then
        call('ZREM', KEYS[1], held)
        call('ZADD', KEYS[1], '0', member)
      end
    elseif note ~= '' and is_new then
      if tonumber(call('ZINCRBY', days_set, '1', 'new')) > most then
        key, said = overflow, '!'
      else
        call('ZADD', KEYS[1], '0', key .. day .. note)
      end
    end
    if is_new and struct.unpack('>I4', column) < 2 then
      call('ZINCRBY', days_set, amount, key .. column)
    elseif is_new then
      call('ZADD', days_set, 'GT', amount, key .. column)
    end
    answer(said)
  end
elseif operation == 'members' then
  -- A page of the set at ARGV[2], between two members.
  for _, member in ipairs(call('ZRANGEBYLEX', KEYS[tonumber(ARGV[2])], ARGV[3], ARGV[4], 'LIMIT', '0', ARGV[5])) do
    answer(member)
  end
elseif operation == 'scan' then
  local page = call('ZSCAN', KEYS[4], ARGV[2], 'COUNT', ARGV[3])
  answer(page[1])
  for index = 1, #page[2], 2 do answer(pack('>d', page[2][index + 1]) .. page[2][index]) end
elseif operation == 'scores' then
  for index = 4, #KEYS do
    for _, score in ipairs(call('ZMSCORE', KEYS[index], unpack(ARGV, 2))) do answer(score and pack('>d', score) or '') end
  end
elseif operation == 'drop' then
  -- Some of the day ARGV[2], and the callers whose last day it is.
  local members = call('ZPOPMIN', KEYS[4], ARGV[3])
  for index = 1, #members, 2 do
    local held = caller(string.sub(members[index], 1, 16))
    if held and #members[index] == 20 and string.sub(held, 17, 20) == ARGV[2] then call('ZREM', KEYS[1], held) end
  end
  if #members == 0 then call('ZREM', KEYS[2], ARGV[2]) else answer('') end
elseif operation == 'values' then
  for _, value in ipairs(call('MGET', unpack(KEYS))) do answer(value or '') end
end
return table.concat(reply)
