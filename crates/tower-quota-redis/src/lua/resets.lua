-- Tells every instance that the key ARGV[1] has been reset. KEYS[1] has the latest such keys, each with its time,
-- and lives for at least ARGV[2] seconds more. A member with no name has the end of that life.

local call, SECOND, MOST = redis.call, 1000000, 10000
local clock = call('TIME')
local now = clock[1] * SECOND + clock[2]
-- After a DEL, a full server takes the write.
call('DEL', KEYS[2])
local last = tonumber(call('ZRANGE', KEYS[1], '-1', '-1', 'WITHSCORES')[2]) or 0
call('ZADD', KEYS[1], string.format('%d', math.max(now, last + 1)), ARGV[1])
-- It is kept below zero, where no reader looks.
local ends = math.max(-(tonumber(call('ZSCORE', KEYS[1], '')) or 0), clock[1] + ARGV[2])
call('ZADD', KEYS[1], string.format('%d', -ends), '')
call('ZREMRANGEBYRANK', KEYS[1], '1', string.format('%d', -MOST - 1))
call('EXPIRE', KEYS[1], string.format('%d', ends - clock[1]))
return 1
