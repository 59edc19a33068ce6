-- Changes the orders. KEYS[1] is a sorted set whose members are each an id, a value, an expiry in microseconds
-- and the id's length, in the order of their bytes. KEYS[3] has the ids that were last changed or deleted, each
-- with the time of that. KEYS[2] has these marks:
--
--   version   Changes with the list. Release 0.2 sets and reads no other mark.
--   logged    The last version that this script has set.
--   began     The time of the first change, which is another once the list has been lost.
--   changed   The time of the last change.
--   unlogged  KEYS[3] lacks some change from before this time, so whoever last looked earlier has to read all.
--   trimmed   The time of the newest change that has been dropped from KEYS[3].
--   restored  The time of the newest copy that an instance has written back.
--   busy      Until then, that instance is taken to be still at it.
--
-- After the first five ARGV come pairs of an id and its member, which is empty to delete it. With a time in
-- ARGV[4] they are an instance's copy from then, and ARGV[5] says whether more will follow. Returns 0 if there was no
-- room, or if the copy is too old: a newer one has been written back, or it cannot be told what has changed since.

local call = redis.call
local now, most, version, copied, has_more = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4]) or 0, ARGV[5] == '1'
local MOST_CHANGES, SECOND = 10000, 1000000

-- Servers differ in whether a score comes as text or as a number.
---@param key string
---@param member string
---@return number
local function score(key, member)
  return tonumber(call('ZSCORE', key, member)) or 0
end

---@param name string
---@param number number
local function mark(name, number)
  call('ZADD', KEYS[2], string.format('%d', number), name)
end

if copied > 0 and copied < math.max(score(KEYS[2], 'restored'), score(KEYS[2], 'trimmed')) then return 0 end
local clock = call('TIME')
local time = math.max(clock[1] * SECOND + clock[2], score(KEYS[2], 'changed') + 1)
-- A server checks `maxmemory` only at a script's first write, and lets a DEL through. A ban is needed most when
-- a flood has filled it, and the orders' own room is bounded.
call('DEL', KEYS[4])

local size, is_full = call('ZCARD', KEYS[1]), false
for place = 6, #ARGV, 2 do
  local id, member = ARGV[place], ARGV[place + 1]
  -- An id that ends in zeros also stands for the caller's other orders of its kind.
  local changed = math.max(score(KEYS[3], id), score(KEYS[3], string.sub(id, 1, -9) .. string.rep('\0', 8)))
  local same = call('ZRANGEBYLEX', KEYS[1], '[' .. id, '[' .. id .. string.rep('\255', 65))
  is_full = copied == 0 and member ~= '' and #same == 0 and size >= most
  if not is_full and (copied == 0 or changed <= copied) then
    if same[1] then call('ZREM', KEYS[1], unpack(same)) end
    if member ~= '' then call('ZADD', KEYS[1], '0', member) end
    if copied == 0 then call('ZADD', KEYS[3], string.format('%d', time), id) end
  end
end

-- Each write looks at a few others, so expired ones never pile up.
local first = tonumber(version) % (size + 1)
for _, other in ipairs(call('ZRANGE', KEYS[1], string.format('%d', first), string.format('%d', first + (is_full and 999 or 3)))) do
  if struct.unpack('>d', other, #other - 8) <= now then call('ZREM', KEYS[1], other) end
end

if copied > 0 or score(KEYS[2], 'version') ~= score(KEYS[2], 'logged') then
  mark('unlogged', time)
elseif call('ZCARD', KEYS[3]) > MOST_CHANGES then
  local oldest = call('ZRANGE', KEYS[3], '0', '0')[1]
  mark('unlogged', math.max(score(KEYS[3], oldest), score(KEYS[2], 'unlogged')))
  mark('trimmed', score(KEYS[3], oldest))
  call('ZREM', KEYS[3], oldest)
end
if copied > 0 then
  mark('restored', copied)
  mark('busy', has_more and time + 5 * SECOND or 0)
end
if score(KEYS[2], 'began') == 0 then mark('began', time) end
mark('changed', time)
call('ZADD', KEYS[2], version, 'version', version, 'logged')
return is_full and 0 or 1
