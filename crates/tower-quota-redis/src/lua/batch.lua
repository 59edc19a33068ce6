-- One batch of operations, each as atomic as if it ran alone.
--
-- ARGV[1] holds them, packed by `script.rs`, which also reads the answers. The first ARGV[3] keys
-- hold partitions: each is read once, and written once if it has changed.

local ADMIT, DECLINE, PEEK, SETTLE, CANCEL, RELEASE, RENEW, BLOCK, RESET = 1, 2, 3, 4, 5, 6, 7, 8, 9
local ADMITTED, COMMITTED, REFUSED, TOO_LARGE = 1, 2, 3, 4
local ALGORITHMS = { bucket, leaky, fixed, sliding, log, slots }

-- A partition is spent, part, at, expires and the end of its block. With `block_for` it goes on
-- with a second tally, of settled spending alone. Changing this needs a new layout in key names.
local SHORT, LONG, BLOCKED, SETTLED = '<ddddd', '<ddddddddd', 5, 5
local partitions, changed = {}, {}
for index, stored in ipairs(call('MGET', unpack(KEYS, 1, tonumber(ARGV[3])))) do
  if stored and #stored == 72 then
    partitions[index] = { unpack_from(LONG, stored) }
  elseif stored and #stored == 40 then
    local spent, part, at, expires, blocked = unpack_from(SHORT, stored)
    partitions[index] = { spent, part, at, expires, blocked }
  else
    partitions[index] = { 0, 0, 0, 0, 0 }
  end
end

local function keep(m, base)
  local p = partitions[m.key]
  p[base + 1], p[base + 2], p[base + 3], p[base + 4] = m.spent, m.part, m.at, m.expires
  changed[m.key] = true
end

-- Makes `m` the meter of the tally at `base`. A clock that steps back refills nothing.
local function open(m, base)
  local p = partitions[m.key]
  m.spent, m.part, m.at, m.expires = p[base + 1] or 0, p[base + 2] or 0, p[base + 3] or 0, p[base + 4] or 0
  if m.algorithm ~= log then return m.algorithm.advance(m, m.at > now and m.at or now) end
  m.log, m.pruned = KEYS[base == 0 and m.aux or m.aux + 1], false
  log.advance(m, max(m.at, now))
  if m.pruned then keep(m, base) end
end

local function with_settled(c, step)
  local m = {
    algorithm = c.algorithm, key = c.key, aux = c.aux, cost = c.cost,
    count = c.count, capacity = c.capacity, period = c.nominal_period,
  }
  open(m, SETTLED)
  local result = step(m)
  keep(m, SETTLED)
  return result
end

-- Sets what the charge's own policy says: `verdict`, and `time`, its wait or its delay.
local function judge(c, id, arrival)
  local algorithm, wait = c.algorithm, 0
  if algorithm == slots then
    c.held, c.ahead = slots.taken(c, id, arrival)
    if c.held + c.ahead >= c.capacity then wait = SECOND end
  else
    c.period = c.nominal_period
    open(c, 0)
    if c.cost > c.capacity then
      c.verdict, c.time = TOO_LARGE, 0
      return
    end
    wait = algorithm.wait(c, c.cost)
  end
  local blocked = partitions[c.key][BLOCKED] - now
  if wait > 0 or blocked > 0 then
    c.verdict, c.time = REFUSED, max(wait, blocked)
  else
    c.verdict, c.time = ADMITTED, algorithm == leaky and time_to_drain(c, c.spent, c.part) or 0
  end
end

local function commit(c, id)
  c.verdict = COMMITTED
  if c.algorithm == slots then
    slots.hold(c, id)
    c.held = c.held + 1
    return
  end
  c.algorithm.spend(c, c.cost)
  keep(c, 0)
  if c.block_for > 0 and not c.provisional then
    with_settled(c, function(m) m.algorithm.spend(m, c.cost) end)
  end
end

local function block_if_settled(c)
  local p = partitions[c.key]
  if p[BLOCKED] <= now and with_settled(c, function(m) return m.algorithm.wait(m, c.cost) end) > 0 then
    c.time = max(c.block_for, c.time)
    p[BLOCKED] = now + c.time
  end
end

local function settle(c, price, receipt)
  local function reprice(m)
    if receipt.ran and price >= c.cost then
      m.algorithm.spend(m, min(price - c.cost, MAX_SPENT))
    else
      m.algorithm.refund(m, c.cost - price, receipt)
    end
  end
  if c.block_for > 0 then
    with_settled(c, c.provisional and function(m) m.algorithm.spend(m, min(price, MAX_SPENT)) end or reprice)
  end
  if price ~= c.cost or not receipt.ran then
    open(c, 0)
    reprice(c)
    keep(c, 0)
  end
end

-- The verdict, its time, r, t, the period, and a receipt. A slot's t is its place in the queue.
local function answer(c, arrival)
  local algorithm, blocked = c.algorithm, c.verdict == REFUSED and partitions[c.key][BLOCKED] > now
  if algorithm == slots then
    local queued = c.queues and call('ZCARD', KEYS[c.aux + 1]) or 0
    local free = blocked and 0 or max(c.capacity - c.held - queued, 0)
    return pack('<Bdddddd', c.verdict, c.time, free, c.ahead, 0, arrival, 0)
  end
  local remaining, reset = c.capacity - algorithm.used(c), c.time
  if blocked or remaining < 0 then remaining = 0 end
  if c.verdict == REFUSED then
    reset = c.time
  elseif remaining < c.cost or remaining == 0 then
    reset = algorithm.wait(c, min(max(c.cost, 1), c.capacity))
  elseif algorithm == fixed then
    reset = c.expires - c.at
  else
    reset = time_to_drain(c, remaining, 0)
  end
  return pack('<Bdddddd', c.verdict, c.time, remaining, reset, c.period, c.at, c.expires)
end

local function admit(charges, count, admitted, id, arrival)
  local patient = admitted
  for index = 1, count do
    local c = charges[index]
    judge(c, id, arrival)
    if c.verdict ~= ADMITTED and not c.shadow then admitted, patient = false, patient and c.queues end
  end
  for index = 1, count do
    local c = charges[index]
    if c.queues then
      if patient and c.verdict == REFUSED and not c.shadow then slots.join(c, id, arrival) else slots.leave(c, id) end
    end
    if admitted and c.verdict == ADMITTED then
      commit(c, id)
    elseif c.verdict == REFUSED and c.block_for > 0 and c.algorithm ~= slots then
      block_if_settled(c)
    end
  end
end

-- The tables of one operation's charges serve the next as well: making them is the larger cost.
local input, cursor, charges, answers, answered = ARGV[1], 1, {}, {}, 0
while cursor <= #input do
  local operation, count, id, time, mark, amount
  operation, count, id, time, mark, amount, cursor = unpack_from('<BHc8ddd', input, cursor)
  for index = 1, count do
    local c, algorithm, flags = charges[index] or {}, nil, nil
    algorithm, flags, c.key, c.aux, c.count, c.capacity, c.period, c.cost, c.block_for, cursor =
      unpack_from('<BBHHddddd', input, cursor)
    c.algorithm, c.nominal_period = ALGORITHMS[algorithm], c.period
    c.shadow, c.provisional, c.queues = flags % 2 == 1, flags % 4 >= 2, flags >= 4
    charges[index] = c
  end

  local c, arrival = charges[1], time > 0 and time or now
  if operation == ADMIT or operation == DECLINE then
    admit(charges, count, operation == ADMIT, id, arrival)
  elseif operation == PEEK then
    judge(c, id, arrival)
  elseif operation == SETTLE or operation == CANCEL then
    settle(c, amount, { at = time, mark = mark, ran = operation == SETTLE })
    judge(c)
  elseif operation == RELEASE then
    slots.release(c, id)
  elseif operation == RENEW then
    slots.hold(c, id)
  elseif operation == BLOCK then
    partitions[c.key][BLOCKED], changed[c.key] = max(partitions[c.key][BLOCKED], now + amount), true
  elseif operation == RESET then
    partitions[c.key], changed[c.key] = { 0, 0, 0, 0, 0 }, true
    if c.algorithm == log then call('DEL', KEYS[c.aux], KEYS[c.aux + (c.block_for > 0 and 1 or 0)]) end
  end
  for index = 1, operation <= CANCEL and count or 0 do
    answered = answered + 1
    answers[answered] = answer(charges[index], arrival)
  end
end

for index in pairs(changed) do
  local p = partitions[index]
  local expires = max(p[4], p[BLOCKED], p[SETTLED + 4] or 0)
  if expires > now then
    call('SET', KEYS[index], pack(p[SETTLED + 1] and LONG or SHORT, unpack(p)), 'PX', lifetime(expires))
  else
    call('DEL', KEYS[index])
  end
end
return table.concat(answers)
