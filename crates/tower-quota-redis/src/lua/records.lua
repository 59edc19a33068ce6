-- Puts one order. KEYS[1] is a sorted set whose members are each an id, a value, an expiry in microseconds
-- and the id's length, in the order of their bytes. KEYS[2] holds its version. It returns whether there was room.

local call = redis.call
local id, member, now, most, version = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local same = call('ZRANGEBYLEX', KEYS[1], '[' .. id, '[' .. id .. string.rep('\255', 65))
local size = call('ZCARD', KEYS[1])
local is_full = member ~= '' and #same == 0 and size >= most
-- This is the first write, so a server that is out of memory refuses it.
if member ~= '' and not is_full then call('ZADD', KEYS[1], '0', member) end
for _, old in ipairs(same) do
  if old ~= member then call('ZREM', KEYS[1], old) end
end

-- Each write looks at a few others, so expired ones never pile up.
local first = tonumber(version) % (size + 1)
for _, other in ipairs(call('ZRANGE', KEYS[1], string.format('%d', first), string.format('%d', first + (is_full and 999 or 3)))) do
  if struct.unpack('>d', other, #other - 8) <= now then call('ZREM', KEYS[1], other) end
end
call('ZADD', KEYS[2], version, 'version')
return is_full and 0 or 1
