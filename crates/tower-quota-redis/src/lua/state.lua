-- Reading and changing the state of one key: its tallies, and its charges in flight.

local PENDING_GRACE = 600 * SECOND
-- A long state has its settled tally after the offset SETTLED, and then its refundable charges at PENDING.
local SETTLED, PENDING = State.LEN, 2 * State.LEN
-- By key: whether it has changed, how long it is kept after it expires, the sibling key that it was
-- read from, and the value that is to be saved for the import.
local changed, kept, moved, to_import = {}, {}, {}, {}

---@param value string|false
---@return number[]
local function state_of(value)
  -- The nils reserve room for a long state, since a table is slow to grow.
  local p = { 0, 0, 0, 0, 0, nil, nil, nil, nil, nil }
  if value and #value == 40 then
    p[1], p[2], p[3], p[4], p[5] = unpack_from(SHORT, value)
  elseif value and #value == 80 then
    p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10] = unpack_from(LONG, value)
  end
  return p
end

-- The key's name under another algorithm. Such names are seldom needed and mostly absent, so they are not
-- among the KEYS, where they would hold up every call while their hash slot moves. Use them with `pcall`.
---@param c Charge
---@param place integer
---@return string
local function sibling(c, place)
  return (string.gsub(KEYS[c.key], '%x+(:%w+)$', string.format('%08x%%1', c.terms[place])))
end

-- Calendar months or a lifetime may be under the name that they had with another algorithm. They move here when written.
---@param c Charge
local function load(c)
  local key, value = c.key, stored[c.key]
  local p = state_of(value)
  if c.nominal_period == 0 and p[State.Expires] <= now then
    for place = Term.Siblings, #c.terms do
      local other = redis.pcall('MGET', sibling(c, place))[1]
      if other and state_of(other)[State.Expires] > p[State.Expires] then p, value, moved[key] = state_of(other), other, sibling(c, place) end
    end
  end
  -- Release 0.2 kept a metered window's dates here. Its totals have to outlast this release's first write.
  if (p[PENDING] or 0) < 0 and c.terms[Term.Siblings] then
    to_import[key], p[PENDING] = { sibling(c, Term.Siblings) .. ':import', value }, 0
    if c.block_for == 0 then p = { unpack(p, 1, State.Blocked) } end
  end
  states[key] = p
end

---@param m Counter
---@param base number
local function keep(m, base)
  local p = states[m.key]
  p[base + State.Spent], p[base + State.Part], p[base + State.At], p[base + State.Expires] = m.spent, m.part, m.at, m.expires
  changed[m.key] = true
end

-- Makes `m` the counter of the tally at `base`. A clock that steps back refills nothing.
---@param m Counter
---@param base number
local function open(m, base)
  local p = states[m.key]
  m.spent, m.part, m.at, m.expires = p[base + State.Spent] or 0, p[base + State.Part] or 0, p[base + State.At] or 0, p[base + State.Expires] or 0
  if m.algorithm ~= log then return m.algorithm.advance(m, m.at > now and m.at or now) end
  m.log, m.pruned = KEYS[base == 0 and m.aux or m.aux + 1], false
  log.advance(m, max(m.at, now))
  if m.pruned then keep(m, base) end
end

-- A counter with the terms of `c` and this tally.
---@param c Charge
---@return Counter
local function counter_like(c, spent, part, at, expires)
  return {
    algorithm = c.algorithm, key = c.key, aux = c.aux, cost = c.cost, count = c.count, capacity = c.capacity,
    terms = c.terms, period = c.nominal_period, spent = spent, part = part, at = at, expires = expires,
  }
end

---@param c Charge
---@param step fun(m: Counter): number?
---@return number?
local function with_settled(c, step)
  local m = counter_like(c, 0, 0, 0, 0)
  open(m, SETTLED)
  local result = step(m)
  keep(m, SETTLED)
  states[c.key][PENDING] = states[c.key][PENDING] or 0
  return result
end

-- Makes `c` the counter of its key, with what slower limits have left.
---@param c Charge
local function open_key(c)
  c.period = c.nominal_period
  open(c, 0)
  local slower = c.notes.slower
  for index = 1, #slower do bucket.fill(c, slower[index]) end
end

-- Lets a bucket's spending last as long as it does under the limit of `c`, if that is longer.
---@param c Charge
local function extend_bucket_expiry(c)
  if c.algorithm ~= bucket and c.algorithm ~= leaky then return end
  local p = states[c.key]
  if bucket.extend_expiry(c, p) then
    changed[c.key] = true
    if (p[SETTLED + State.Expires] or 0) > now then p[SETTLED + State.Expires] = p[State.Expires] end
  end
  local slower = c.notes.slower
  for index = 1, #slower do
    if bucket.extend_expiry(c, slower[index]) then notes.change(c.notes) end
  end
end

-- Forgets what the tally at `base` of `p` held beyond `capacity` when a grant ended `at`.
---@param c Charge
---@param p number[]
---@param base number
---@param at number
---@param capacity number
local function write_off(c, p, base, at, capacity)
  local m = counter_like(c, unpack(p, base + State.Spent, base + State.Expires))
  if c.algorithm == bucket and m.at < at then
    bucket.advance(m, at)
    if bucket.used(m) <= capacity then return end
    bucket.cap(m, capacity, 0)
  elseif c.algorithm == sliding and m.expires == at + m.period then
    m.spent = min(m.spent, capacity)
  elseif c.algorithm == sliding and m.expires == at + 2 * m.period then
    m.part = min(m.part, capacity)
  end
  p[base + State.Spent], p[base + State.Part], p[base + State.At], p[base + State.Expires] = m.spent, m.part, m.at, m.expires
end

-- The terms have the last grant that has ended, and then the next. Nothing is stored for this alone.
---@param c Charge
local function end_grants(c)
  local t, p = c.terms, states[c.key]
  for place = Term.EndedGrant, Term.OpenGrant, 2 do
    local at, capacity = t[place], t[place + 1]
    if at > 0 and at <= now then
      for base = 0, p[PENDING] and SETTLED or 0, SETTLED do write_off(c, p, base, at, capacity) end
      for _, tally in ipairs(c.notes.slower) do write_off(c, tally, 0, at, capacity) end
      if place > Term.EndedGrant and c.algorithm == bucket then c.capacity, c.grant_end = min(c.capacity, capacity), at end
    end
  end
end

-- The sum of the refundable charges whose owners are noted.
---@param c Charge
---@return number
local function owned(c)
  local sum, owners = 0, c.notes.owners
  for index = 1, #owners do sum = sum + owners[index][SUM] end
  return sum
end

-- The sum of the key's refundable charges. A token bucket's is in its state.
---@param c Charge
---@return number
local function pending(c)
  return c.algorithm == bucket and (states[c.key][PENDING] or 0) or owned(c)
end

-- What of this window's and of the last one's spending is only held in shares.
---@param c Charge
---@return number
---@return number
local function leased(c)
  if c.terms[Term.Leases] == 0 then return 0, 0 end
  if c.algorithm == bucket then return pending(c), 0 end
  local earlier, start = 0, c.expires - c.period * (c.algorithm == sliding and 2 or 1)
  for _, owner in ipairs(c.notes.owners) do
    if owner[LAST] < start and start <= now then earlier = earlier + owner[SUM] end
  end
  return pending(c) - earlier, earlier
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
  n.expires = max(n.expires, now + PENDING_GRACE, p[State.Expires], p[State.Blocked], p[SETTLED + State.Expires] or 0, p[State.Expires] + kept[c.key])
  notes.change(n)
end

-- Drops the settled tally once nothing needs it.
---@param c Charge
local function shorten(c)
  local p = states[c.key]
  if p[PENDING] == 0 and c.block_for == 0 then
    for field = SETTLED + State.Spent, PENDING do p[field] = nil end
  end
end

-- The charges of a process that has died stay charged, as those of a caller who hangs up do.
---@param c Charge
local function settle_dead_owners(c)
  local owners = c.notes.owners
  for index = 1, #owners do
    local owner = owners[index]
    if owner[SUM] > 0 and owner[HOLD_END] <= real_now then
      if tracks_settled(c) then
        with_settled(c, function(m) m.algorithm.spend_earlier(m, owner[SUM], owner[LAST]) end)
      end
      if c.block_for > 0 then notes.excuse(c.notes, states[c.key][State.Expires]) end
      add_pending(c, owner, -owner[SUM])
      shorten(c)
    end
  end
end

-- Whether the key's logs are free of old entries, without which nothing can be decided.
---@param c Charge
---@return boolean
local function is_ready(c)
  local ready = true
  for base = 0, c.block_for > 0 and SETTLED or 0, SETTLED do
    local m = counter_like(c, 0, 0, 0, 0)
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
    local m = counter_like(c, unpack(tally))
    bucket.advance(m, max(m.at, now))
    if bucket.wait(m, c.cost) > 0 then return false end
  end
  return true
end
