-- Taking back what an instance remembers of a key, after this server has lost data. Many instances do so, so
-- the higher of two tallies counts, and never their sum.

---@param m Counter
---@param c Charge
---@param tally number[]
local function raise(m, c, tally)
  if m.algorithm == bucket or m.algorithm == leaky then return bucket.fill(m, tally) end
  if m.algorithm == log then
    -- All that is known of the entries is their sum and the newest one's time. A log that has that entry is whole.
    local newest = tally[State.Expires] - m.period
    if call('ZCOUNT', m.log, digits(newest), digits(newest)) > 0 then return end
    return log.spend_earlier(m, max(tally[State.Spent] - m.spent, 0), newest)
  end
  local seen = counter_like(c, unpack(tally))
  m.algorithm.advance(seen, m.at)
  -- A window that is open does not move, so the remembered one takes the place of any that has opened since.
  m.spent, m.part, m.expires = max(m.spent, seen.spent), max(m.part, seen.part), seen.expires
end

---@param c Charge
---@param tally number[]
---@param blocked number
---@param intact_until number
local function restore(c, tally, blocked, intact_until)
  local p, at = states[c.key], tally[State.At]
  if at <= c.notes.reset then return end
  if at >= c.notes.unblocked and blocked > max(p[State.Blocked], now) then p[State.Blocked], changed[c.key] = blocked, true end
  if at < p[State.At] and p[State.At] <= intact_until then return end
  extend_bucket_expiry(c)
  open_key(c)
  if tracks_settled(c) then with_settled(c, function(m) raise(m, c, tally) end) end
  raise(c, c, tally)
  -- It is not known which of these requests were answered.
  if c.block_for > 0 and c.expects_refunds then notes.excuse(c.notes, c.expires) end
  keep(c, 0)
end
