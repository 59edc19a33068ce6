-- Admits up to `times` equal requests under token buckets and nothing else, in a few steps however
-- many they are. It answers with how many, and with the states as it leaves them. Whatever is
-- not that simple, a refusal included, is left to the general operation.
--
-- A level is the spending in the coarsest parts that are exact for the limit. `packing.rs` has
-- made sure that a full bucket of them stays below 2^51.
local levels = {}
---@param first number
---@param last number
---@param times number
---@return number
local function admit_plain(first, last, times)
  local input, terms, stored, levels, now = input, terms, stored, levels, now
  for cursor = first, last, Part.LEN do
    local t, key, notes, level = terms[input[cursor + Part.Terms]], input[cursor + Part.Value], input[cursor + Part.Notes], 0
    local value, capacity, unit = stored[key], t[Term.Capacity], t[Term.GrainsInUnit]
    if states[key] or notes ~= 0 and stored[notes] then return 0 end
    if value then
      if #value ~= 40 then return 0 end
      local spent, part, at, expires, blocked = unpack_from(SHORT, value)
      if blocked ~= 0 and (blocked > now or blocked == SHARED and t[Term.LimitsVary] == 0) then return 0 end
      if expires > now then
        local grain, drain = t[Term.Grain], t[Term.Drain]
        level = spent * unit + part / grain
        -- An expiry that is not this level's has been written under another limit.
        local slack = (expires - at) * drain - level
        if at > now or spent > capacity or part % grain ~= 0 or slack < 0 or slack >= drain then return 0 end
        level = level - (now - at) * drain
      elseif at > now then
        return 0
      end
    elseif full then
      return 0
    end
    local room, step = capacity * unit - level, t[Term.Cost] * unit
    if room < times * step then
      if room < step then return 0 end
      times = (room - room % step) / step
    end
    levels[cursor - first + 1] = level
  end
  local answers, expiries, place = answers, expiries, answered
  for cursor = first, last, Part.LEN do
    local t, key = terms[input[cursor + Part.Terms]], input[cursor + Part.Value]
    local unit, drain = t[Term.GrainsInUnit], t[Term.Drain]
    local level = levels[cursor - first + 1] + times * t[Term.Cost] * unit
    local part, rounded = level % unit, level + drain - 1
    local expires = now + (rounded - rounded % drain) / drain
    local value = pack(SHORT, (level - part) / unit, part * t[Term.Grain], now, expires, t[Term.LimitsVary] * SHARED)
    place = place + 1
    stored[key], expiries[key], answers[place] = value, expires, value
  end
  answered = place
  return times
end

local cursor, operation, run, finish = 1, input[1], nil, nil
while operation do
  local count, first = input[cursor + 1], cursor + 2
  cursor = first + Part.LEN * count
  if operation == Op.Plain then
    local heading, times = answered + 1, input[cursor]
    -- The heading is set first, since a table with a gap is slower.
    answers[heading], answered = '\1\0', heading
    local admitted = admit_plain(first, cursor - Part.LEN, times)
    if admitted ~= 1 then answers[heading] = pack('<H', admitted) end
    for _ = admitted + 1, times do
      if not run then run, finish = general() end
      run(Op.Admit, first, count, nil, 0, 0, 0, 0, 0)
    end
    cursor = cursor + 1
  else
    if not run then run, finish = general() end
    run(operation, first, count, input[cursor + Detail.Id], input[cursor + Detail.Time], input[cursor + Detail.Mark],
      input[cursor + Detail.Generation], input[cursor + Detail.Amount], input[cursor + Detail.Happened])
    cursor = cursor + Detail.LEN
  end
  operation = input[cursor]
end

local vacated = finish and finish()
local keys, seconds, above, up_to = KEYS, '', 0, 0
for key = 1, values - 1 do
  local expires = expiries[key]
  if expires and expires <= now then
    call('DEL', keys[key])
  -- A lifetime gets no TTL. For a user who may not SET, it gets one of two centuries.
  elseif expires and (expires < Time.NEVER or redis.pcall('SET', keys[key], stored[key]).err) then
    if expires <= above or expires > up_to then seconds, above, up_to = lifetime(expires) end
    call('SETEX', keys[key], seconds, stored[key])
  end
end
if vacated and vacated[1] then call('DEL', unpack(vacated)) end
local reply = table.concat(answers)
-- A call that changed nothing can safely be taken for one that never ran.
if full and not (holds_slots or next(expiries)) then
  call('DEL', journal)
else
  call('SETEX', journal, JOURNAL_SECONDS, reply)
end
return reply
