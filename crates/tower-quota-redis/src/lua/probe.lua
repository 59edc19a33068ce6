-- Checks that a node takes writes. Each of the two KEYS has two ARGV: whether to write it, and its life in seconds.
-- With ARGV[5], it also asks what the node says of itself, here because a Redis proxy would not pass INFO on.
-- Returns for each key whether it existed and whether it is written now, and then that text.

redis.call('TIME')
local result = {}
for index, key in ipairs(KEYS) do
  local existed, is_written = redis.call('EXISTS', key), false
  if existed == 0 or ARGV[2 * index - 1] == '1' then
    -- A replica and a user without the rights refuse the write. A full server still serves the keys that it has.
    local refusal = redis.pcall('SETEX', key, ARGV[2 * index], '').err
    if refusal and not string.find(refusal, 'OOM', 1, true) then return { err = refusal } end
    is_written = not refusal
  end
  result[index] = { existed, is_written and 1 or 0 }
end
result[3] = ''
if ARGV[5] ~= '1' then return result end
for _, section in ipairs({ 'server', 'memory' }) do
  local text = redis.pcall('INFO', section)
  if type(text) == 'string' then result[3] = result[3] .. text end
end
return result
