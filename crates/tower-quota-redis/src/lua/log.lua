-- Sliding logs: the sorted set `m.log` has an entry (time, cost) for each microsecond with an
-- admission, and `spent` is their sum. The set changes at once, so the sum has to be kept too.

local log = { used = fixed.used }

-- How many more entries this call may read. Each operation gets a few even when that is none.
local reads_left, FEW = 10000, 16
-- By the set's name: whether all its old entries are gone, and the waits found since it changed.
local is_pruned, waits = {}, {}

-- Drops old entries, as many as this call can afford. `log.is_ready` says if that was all.
---@param m Counter
---@param at number
function log.advance(m, at)
  m.at = at
  if at >= m.expires then m.spent, m.expires, is_pruned[m.log] = 0, at, true end
  if is_pruned[m.log] then return end
  local most = max(reads_left, FEW)
  local aged = call('ZRANGEBYSCORE', m.log, '-inf', digits(at - m.period), 'LIMIT', '0', digits(most))
  for _, entry in ipairs(aged) do
    m.spent, m.pruned = max(m.spent - select(2, unpack_from('<dd', entry)), 0), true
  end
  if m.pruned then call('ZREMRANGEBYRANK', m.log, '0', digits(#aged - 1)) end
  reads_left, is_pruned[m.log] = reads_left - #aged, #aged < most
end

---@param m Counter
---@return boolean
function log.is_ready(m)
  return is_pruned[m.log]
end

-- The time of the entry with which `excess` units will have aged out. Past the entries that this
-- call can afford to read, each is taken to hold one unit, so the time is never too early.
---@param m Counter
---@param excess number
---@return number?
local function time_of_unit(m, excess)
  local first, most = 0, max(reads_left, FEW)
  if excess > FEW and call('ZCARD', m.log) >= m.spent then most = 0 end
  while first < most do
    local entries = call('ZRANGE', m.log, digits(first), digits(first + min(excess, 256, most - first) - 1))
    if #entries == 0 then return nil end
    reads_left = reads_left - #entries
    for _, entry in ipairs(entries) do
      local time, spent = unpack_from('<dd', entry)
      excess, first = excess - spent, first + 1
      if excess <= 0 then return time end
    end
  end
  local rank = digits(first + excess - 1)
  local entry = call('ZRANGE', m.log, rank, rank)[1]
  return entry and (unpack_from('<d', entry))
end

---@param m Counter
---@param cost number
---@return number
function log.wait(m, cost)
  local excess = m.spent + cost - m.count
  if excess <= 0 then return 0 end
  local known = waits[m.log] or {}
  -- With no such entry, all of the log has to age out.
  waits[m.log], known[excess] = known, known[excess] or time_of_unit(m, excess) or m.expires - m.period
  return known[excess] + m.period - m.at
end

---@param m Counter
---@param time number
---@param by number
local function change_entry(m, time, by)
  local score = digits(time)
  local entry = call('ZRANGEBYSCORE', m.log, score, score)[1]
  local before = entry and select(2, unpack_from('<dd', entry)) or 0
  local after = max(before + by, 0)
  if after == before then return end
  if after > 0 then call('ZADD', m.log, score, pack('<dd', time, after)) end
  if entry then call('ZREM', m.log, entry) end
  m.spent, waits[m.log] = max(m.spent + after - before, 0), nil
end

---@param m Counter
---@param amount number
---@param time number
function log.spend_earlier(m, amount, time)
  amount, time = min(amount, MAX_SPENT - m.spent), min(time, m.at)
  if amount == 0 or time + m.period <= m.at then return end
  if m.spent == 0 and call('EXISTS', m.log) == 1 then call('DEL', m.log) end
  change_entry(m, time, amount)
  m.expires = max(m.expires, time + m.period)
  call('EXPIRE', m.log, (lifetime(m.expires)))
end

---@param m Counter
---@param cost number
function log.spend(m, cost)
  log.spend_earlier(m, cost, m.at)
end

---@param m Counter
---@param amount number
---@param receipt Receipt
function log.refund(m, amount, receipt)
  if m.spent == 0 then return end
  change_entry(m, receipt.at, -amount)
  local newest = call('ZRANGE', m.log, '-1', '-1')[1]
  m.expires = newest and unpack_from('<d', newest) + m.period or m.at
end

-- Takes `amount` off the first few entries from about `time`, since another clock has timed it.
---@param m Counter
---@param amount number
---@param time number
function log.refund_earlier(m, amount, time)
  if time + m.period <= m.at then return end
  for _, entry in ipairs(call('ZRANGEBYSCORE', m.log, digits(time - SECOND / 10), '+inf', 'LIMIT', '0', digits(FEW))) do
    local at, spent = unpack_from('<dd', entry)
    if amount > 0 then log.refund(m, amount, { at = at, mark = 0, generation = 0, ran = true }) end
    amount = amount - spent
  end
end
