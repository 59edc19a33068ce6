-- Reading and changing the state of one key: its tallies, and its charges in flight.

local PENDING_GRACE = 600 * SECOND
-- For two periods after its end, and a quarter for long ones, a metered window can be the previous one or
-- overlap the one that the calendar gives as that.
local KEPT_PERIODS = 2.25
-- BLOCKED and PENDING are indexes into a state. SETTLED is an offset: the settled tally is at 6 to 9.
local BLOCKED, SETTLED, PENDING = 5, 5, 10
-- By key: whether it has changed, and for how long its total is kept after its window.
local changed, kept = {}, {}

---@param key integer
local function load(key)
  local value = stored[key]
  if value and #value == 80 then
    states[key] = { unpack_from(LONG, value) }
  elseif value and #value == 40 then
    local spent, part, at, expires, blocked = unpack_from(SHORT, value)
    states[key] = { spent, part, at, expires, blocked }
  else
    states[key] = { 0, 0, 0, 0, 0 }
  end
end

-- The dates of a day, a week or a month are kept in place of the pending sum, which
-- only a bucket needs there. They are quarters of an hour: its end, and in 14 bits each, its length and
-- the previous one's, less `shortest`. The number is negative, so that older releases ignore it.
local QUARTER_HOUR, SPAN = 900 * SECOND, 2 ^ 14

---@param time number
---@return number
local function quarter_hours(time)
  return floor(time / QUARTER_HOUR + 0.5)
end

---@param m Meter
---@return number
local function shortest(m)
  return max(quarter_hours(m.terms[7]) - SPAN / 2, 0)
end

---@param m Meter
---@return boolean
local function moves_an_open_month(m)
  local last_end = states[m.key][4]
  return m.terms[REALIGN] == TO_BILLING_DATE and m.at < last_end and m.expires ~= last_end
end

-- When the previous window began and when that of `m` did, if the key has such dates.
---@param m Meter
---@return number?
---@return number?
local function window_starts(m)
  if m.algorithm ~= fixed or m.terms[7] % (86400 * SECOND) > 0 then return nil end
  local p = states[m.key]
  local dates, last_end = -(p[PENDING] or 0), p[4]
  -- An unmetered key has dates from the time that a new billing day moves its month.
  if m.terms[KEEPS_PREVIOUS] == 0 and dates <= 0 and not moves_an_open_month(m) then return nil end
  local known = floor(dates / SPAN / SPAN) == quarter_hours(last_end)
  local start = last_end - (floor(dates / SPAN) % SPAN + shortest(m)) * QUARTER_HOUR
  if m.at < last_end and m.expires ~= last_end and m.terms[REALIGN] == TO_MONDAY and p[3] < m.usual_start then
    last_end = m.usual_start
  end
  local before, is_metered = start - (dates % SPAN + shortest(m)) * QUARTER_HOUR, m.terms[KEEPS_PREVIOUS] == 1
  if m.at < last_end then
    if known and (before < start or not is_metered) then return before, start end
    local last_write = p[3] - p[3] % QUARTER_HOUR
    if not is_metered then return last_write, last_write end
    local guess = min(last_end - m.period, last_write)
    return guess - m.previous_period, guess
  elseif p[4] > 0 and last_end + longest_gap(m.period) > m.usual_start then
    return known and before < start and start or last_end - m.previous_period, last_end
  end
  return max(p[4], m.usual_start - m.previous_period), m.usual_start
end

---@param m Meter
local function keep_window_starts(m)
  local p, before, start = states[m.key], m.before, m.start
  if not start then return end
  local function packed(span) return min(max(quarter_hours(span) - shortest(m), 0), SPAN - 1) end
  for index = SETTLED + 1, SETTLED + 4 do p[index] = p[index] or 0 end
  p[PENDING] = -((quarter_hours(m.expires) * SPAN + packed(m.expires - start)) * SPAN + packed(start - before))
end

---@param m Meter
---@param base number
local function keep(m, base)
  local p = states[m.key]
  if base == 0 then keep_window_starts(m) end
  p[base + 1], p[base + 2], p[base + 3], p[base + 4] = m.spent, m.part, m.at, m.expires
  changed[m.key] = true
end

-- Makes `m` the meter of the tally at `base`. A clock that steps back refills nothing.
---@param m Meter
---@param base number
local function open(m, base)
  local p = states[m.key]
  m.spent, m.part, m.at, m.expires = p[base + 1] or 0, p[base + 2] or 0, p[base + 3] or 0, p[base + 4] or 0
  if m.algorithm ~= log then return m.algorithm.advance(m, m.at > now and m.at or now) end
  m.log, m.pruned = KEYS[base == 0 and m.aux or m.aux + 1], false
  log.advance(m, max(m.at, now))
  if m.pruned then keep(m, base) end
end

-- A meter with the terms of `c` and this tally.
---@param c Charge
---@return Meter
local function meter_like(c, spent, part, at, expires)
  return {
    algorithm = c.algorithm, key = c.key, aux = c.aux, cost = c.cost, count = c.count, capacity = c.capacity,
    terms = c.terms, period = c.nominal_period, spent = spent, part = part, at = at, expires = expires,
  }
end

---@param c Charge
---@param step fun(m: Meter): number?
---@return number?
local function with_settled(c, step)
  local m = meter_like(c, 0, 0, 0, 0)
  open(m, SETTLED)
  m.before, m.start = c.before, c.start
  local result = step(m)
  keep(m, SETTLED)
  states[c.key][PENDING] = states[c.key][PENDING] or 0
  return result
end

-- Makes `c` the meter of its key, with what slower limits have left.
---@param c Charge
local function open_key(c)
  c.period = c.nominal_period
  open(c, 0)
  c.before, c.start = window_starts(c)
  for _, tally in ipairs(c.notes.slower) do bucket.fill(c, tally) end
end

-- Lets a bucket's spending last as long as it does under the limit of `c`, if that is longer.
---@param c Charge
local function hold(c)
  if c.algorithm ~= bucket and c.algorithm ~= leaky then return end
  local p = states[c.key]
  if bucket.extend_expiry(c, p) then
    changed[c.key] = true
    if (p[SETTLED + 4] or 0) > now then p[SETTLED + 4] = p[4] end
  end
  for _, tally in ipairs(c.notes.slower) do
    if bucket.extend_expiry(c, tally) then notes.change(c.notes) end
  end
end

-- Whether the shares of a process that has died stay noted, so that nobody is billed for them.
---@param c Charge
---@return boolean
local function strands(c)
  return c.terms[LEASES] == 1 and c.algorithm ~= bucket
end

-- The sum of the refundable charges whose owners are noted.
---@param c Charge
---@return number
local function owned(c)
  local sum = 0
  for _, owner in ipairs(c.notes.owners) do
    if owner[HOLD_END] > real_now or not strands(c) then sum = sum + owner[SUM] end
  end
  return sum
end

-- The sum of the key's refundable charges. A token bucket's is in its state, as older releases
-- expect.
---@param c Charge
---@return number
local function pending(c)
  return c.algorithm == bucket and (states[c.key][PENDING] or 0) or owned(c)
end

-- What of this window's and of the last one's spending is only held in shares, live or stranded.
---@param c Charge
---@return number
---@return number
local function leased(c)
  if c.terms[LEASES] == 0 then return 0, 0 end
  if not strands(c) then return pending(c), 0 end
  local start = has_start(c) and c.start or c.expires - c.period * (c.algorithm == sliding and 2 or 1)
  local current, previous = 0, 0
  for _, owner in ipairs(c.notes.owners) do
    if owner[LAST] >= start then
      current = current + owner[SUM]
    elseif owner[LAST] >= (c.before or start - c.period) then
      previous = previous + owner[SUM]
    end
  end
  return current, previous
end

---@param c Charge
---@return boolean
local function tracks_settled(c)
  return c.block_for > 0 or c.algorithm == bucket and pending(c) > 0
end

---@param c Charge
---@param owner number[]
---@param by number
local function add_pending(c, owner, by)
  local p, n = states[c.key], c.notes
  if c.algorithm == bucket and (p[PENDING] or by > 0) then
    p[PENDING], changed[c.key] = max((p[PENDING] or 0) + by, 0), true
  end
  owner[SUM] = max(owner[SUM] + by, 0)
  -- The notes have to last as long as the state does.
  n.expires = max(n.expires, now + PENDING_GRACE, p[4], p[BLOCKED], p[SETTLED + 4] or 0, p[4] + (kept[c.key] or 0))
  notes.change(n)
end

-- Drops the settled tally once nothing needs it.
---@param c Charge
local function shorten(c)
  local p = states[c.key]
  if p[PENDING] == 0 and c.block_for == 0 then states[c.key] = { unpack(p, 1, BLOCKED) } end
end

-- The charges of a process that has died stay charged, and stop counting as in flight.
---@param c Charge
local function settle_for_the_dead(c)
  for _, owner in ipairs(c.notes.owners) do
    local is_kept = strands(c) and owner[LAST] + KEPT_PERIODS * c.longest_period > now
    if owner[SUM] > 0 and owner[HOLD_END] <= real_now and not is_kept then
      if tracks_settled(c) then
        with_settled(c, function(m) m.algorithm.spend_earlier(m, owner[SUM], owner[LAST]) end)
      end
      add_pending(c, owner, -owner[SUM])
      shorten(c)
    end
  end
end

-- Whether the key's logs are free of old entries, without which nothing can be decided.
---@param c Charge
---@return boolean
local function is_ready(c)
  if c.algorithm ~= log then return true end
  local ready = true
  for base = 0, c.block_for > 0 and SETTLED or 0, SETTLED do
    local m = meter_like(c, 0, 0, 0, 0)
    open(m, base)
    ready = ready and log.is_ready(m)
  end
  return ready
end

-- Whether the cost would fit if every charge in flight were refunded.
---@param c Charge
---@return boolean
local function fits_without_pending(c)
  if tracks_settled(c) then
    if with_settled(c, function(m) return m.algorithm.wait(m, c.cost) end) > 0 then return false end
  elseif max(c.algorithm.used(c) - pending(c), 0) + c.cost > c.capacity then
    return false
  end
  for _, tally in ipairs(c.notes.slower) do
    local m = meter_like(c, unpack(tally))
    bucket.advance(m, max(m.at, now))
    if bucket.wait(m, c.cost) > 0 then return false end
  end
  return true
end
