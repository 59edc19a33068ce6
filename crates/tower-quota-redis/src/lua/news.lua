-- What has changed. KEYS[1] to KEYS[3] are as in `records.lua`, and KEYS[4] as in `resets.lua`. ARGV[1] is the time
-- of the last change to the orders that the caller has, ARGV[2] that of the last reset, and ARGV[3] the most of each
-- to send. Returns the time, the marks, each changed id with its time and its member, and each reset with its time.

local call = redis.call
local clock, marks, changes, resets = call('TIME'), call('ZRANGE', KEYS[2], '0', '-1', 'WITHSCORES'), {}, {}

-- Servers differ in whether a score comes as text or as a number, and pass a large number on with an exponent.
---@param score string|number
---@return string
local function digits(score)
  return string.format('%d', tonumber(score))
end

for place = 2, #marks, 2 do marks[place] = digits(marks[place]) end
local changed = marks[1] and call('ZRANGEBYSCORE', KEYS[3], '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', '0', ARGV[3]) or {}
for place = 1, #changed, 2 do
  local id = changed[place]
  local member = call('ZRANGEBYLEX', KEYS[1], '[' .. id, '[' .. id .. string.rep('\255', 65), 'LIMIT', '0', '1')[1]
  changes[#changes + 1] = { id, digits(changed[place + 1]), member or '' }
end
local reset = call('ZRANGEBYSCORE', KEYS[4], '(' .. ARGV[2], '+inf', 'WITHSCORES', 'LIMIT', '0', ARGV[3])
for place = 1, #reset, 2 do resets[#resets + 1] = { reset[place], digits(reset[place + 1]) } end
return { digits(clock[1] * 1000000 + clock[2]), marks, changes, resets }
