-- The lists of `records.rs`. KEYS[1] is a sorted set whose members are each an id, a value, an expiry
-- in microseconds and the id's length, in the order of their bytes. KEYS[2] holds its version.

local call, operation = redis.call, ARGV[1]
local LAST = string.rep('\255', 65)

if operation == 'version' then return call('ZSCORE', KEYS[2], 'version') or '' end

-- A page of the members that start with ARGV[2], after the member ARGV[3]. Each has its length first.
if operation == 'read' then
  local from = ARGV[3] == '' and '[' .. ARGV[2] or '(' .. ARGV[3]
  local members = call('ZRANGEBYLEX', KEYS[1], from, '[' .. ARGV[2] .. LAST, 'LIMIT', '0', ARGV[4])
  for index, member in ipairs(members) do members[index] = struct.pack('>I4', #member) .. member end
  return table.concat(members)
end

---@param member string
---@return number
local function expiry(member)
  return (struct.unpack('>d', member, #member - 8))
end

local id, member, now, most, version = ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6]
local same = call('ZRANGEBYLEX', KEYS[1], '[' .. id, '[' .. id .. LAST)
local size, is_full = call('ZCARD', KEYS[1]), false
if member ~= '' then
  is_full = #same == 0 and size >= most
  -- This is the first write, so a server that is out of memory refuses it.
  local result = is_full or redis.pcall('ZADD', KEYS[1], '0', member)
  if type(result) == 'table' then return string.find(result.err, 'OOM', 1, true) and 'oom' or result end
end
for _, old in ipairs(same) do
  if old ~= member then call('ZREM', KEYS[1], old) end
end

-- Each write looks at a few others, so expired ones never pile up.
local first = tonumber(version) % (size + 1)
for _, other in ipairs(call('ZRANGE', KEYS[1], string.format('%d', first), string.format('%d', first + (is_full and 999 or 3)))) do
  if expiry(other) <= now then call('ZREM', KEYS[1], other) end
end
call('ZADD', KEYS[2], version, 'version')
return is_full and 'full' or ''
