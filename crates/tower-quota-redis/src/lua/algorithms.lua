-- Buckets and windows, step for step as in the memory store.
--
-- A counter is a charge's terms (count, capacity, period) together with a tally (spent, part, at,
-- expires). `advance` brings the tally up to `at`; nothing is stored until it is copied back.

---@class Counter
---@field algorithm table
---@field key integer The place of its state in KEYS
---@field aux integer The place of its first sorted set
---@field count number
---@field capacity number
---@field period number
---@field cost number
---@field terms number[] By `Term`
---@field spent number
---@field part number
---@field at number
---@field expires number
---@field log? string
---@field pruned? boolean

---@class Receipt
---@field at number
---@field mark number
---@field generation number
---@field ran boolean Whether the request reached its handler

-- Buckets: `spent` whole units and `part` of `period` more. `count` parts drain each microsecond.

---@param m Counter
---@param whole number
---@param part number
---@return number
local function time_to_drain(m, whole, part)
  local count = m.count
  local time, rest = mul_div(whole, m.period, count)
  rest = rest + part
  time = time + (rest + -rest % count) / count
  return time < HORIZON and time or HORIZON
end

---@param m Counter
---@param whole number
---@param part number
---@param other_whole number
---@param other_part number
---@return number
---@return number
local function less(m, whole, part, other_whole, other_part)
  whole, part = whole - other_whole, part - other_part
  if part < 0 then whole, part = whole - 1, part + m.period end
  if whole < 0 then return 0, 0 end
  return whole, part
end

-- What still counts of `amount`, which began to drain at `time`.
---@param m Counter
---@param amount number
---@param time number
---@return number
---@return number
local function not_drained(m, amount, time)
  if m.at <= time then return amount, 0 end
  return less(m, amount, 0, mul_div(m.at - time, m.count, m.period))
end

local bucket = {}

---@param m Counter
---@param at number
function bucket.advance(m, at)
  if at >= m.expires then
    m.spent, m.part, m.expires = 0, 0, at
  elseif at > m.at then
    m.spent, m.part = less(m, m.spent, m.part, mul_div(at - m.at, m.count, m.period))
  end
  m.at = at
end

---@param m Counter
---@return number
function bucket.used(m)
  return m.part > 0 and m.spent + 1 or m.spent
end

---@param m Counter
---@param cost number
---@return number
function bucket.wait(m, cost)
  local excess = m.spent + cost - m.capacity
  if excess < 0 or excess == 0 and m.part == 0 then return 0 end
  return min(time_to_drain(m, excess, m.part), m.expires - m.at)
end

---@param m Counter
---@param cost number
function bucket.spend(m, cost)
  m.spent = m.spent + cost
  if m.spent >= MAX_SPENT then m.spent, m.part = MAX_SPENT, 0 end
  m.expires = m.at + time_to_drain(m, m.spent, m.part)
end

-- Each `spend_earlier` spends what still counts of `amount`, which was admitted at `time`. For a
-- bucket, that is when it began to refill, and `grant_end` is the end of the grant that it came from.
---@param m Counter
---@param amount number
---@param time number
---@param grant_end number?
function bucket.spend_earlier(m, amount, time, grant_end)
  local spent, spent_part = m.spent, m.part
  local whole, part = not_drained(m, amount, time)
  m.part = m.part + part
  if m.part >= m.period then whole, m.part = whole + 1, m.part - m.period end
  bucket.spend(m, whole)
  if not grant_end then return end
  whole, part = less(m, m.capacity, 0, mul_div(now - grant_end, m.count, m.period))
  if whole < spent or whole == spent and part < spent_part then whole, part = spent, spent_part end
  bucket.cap(m, whole, part)
end

---@param m Counter
---@param amount number
---@param counts number
---@param counts_part number
local function give_back(m, amount, counts, counts_part)
  if counts >= amount then counts, counts_part = amount, 0 end
  m.spent, m.part = less(m, m.spent, m.part, counts, counts_part)
  m.expires = m.at + time_to_drain(m, m.spent, m.part)
end

---@param m Counter
---@param amount number
---@param receipt Receipt
function bucket.refund(m, amount, receipt)
  if receipt.ran then
    give_back(m, amount, not_drained(m, m.cost, receipt.at))
  else
    give_back(m, amount, mul_div(max(receipt.mark - m.at, 0), m.count, m.period))
  end
end

-- Each `refund_earlier` gives back `amount`, which was admitted at `time` and has no receipt.
---@param m Counter
---@param amount number
function bucket.refund_earlier(m, amount)
  give_back(m, amount, amount, 0)
end

---@param m Counter
---@param whole number
---@param part number
function bucket.cap(m, whole, part)
  if whole < m.spent or whole == m.spent and part < m.part then
    m.spent, m.part, m.expires = whole, part, m.at + time_to_drain(m, whole, part)
  end
end

-- Keeps what a faster limit has spent until this one has refilled it, but for no longer than it
-- takes to refill a period's worth. A tally is spent, part, at and expires.
---@param m Counter
---@param tally number[]
---@return boolean changed
function bucket.extend_expiry(m, tally)
  if now >= tally[State.Expires] then return false end
  local most = m.count > m.capacity and m.count or m.capacity
  local expires = tally[State.At] + (tally[State.Spent] >= most and time_to_drain(m, most, 0) or time_to_drain(m, tally[State.Spent], tally[State.Part]))
  if expires <= tally[State.Expires] then return false end
  tally[State.Expires] = expires
  return true
end

-- Raises `m` to the level of `tally`, if that is the fuller as this limit sees it.
---@param m Counter
---@param tally number[]
function bucket.fill(m, tally)
  if m.at >= tally[State.Expires] then return end
  local whole, part = less(m, tally[State.Spent], tally[State.Part], mul_div(max(m.at - tally[State.At], 0), m.count, m.period))
  if whole > m.spent or whole == m.spent and part > m.part then m.spent, m.part = whole, part end
  m.expires = max(m.expires, tally[State.Expires])
end

local leaky = {
  advance = bucket.advance, used = bucket.used, wait = bucket.wait, spend = bucket.spend,
  spend_earlier = bucket.spend_earlier, refund_earlier = bucket.refund_earlier,
}

-- How long the next request waits: until no more than the burst is left.
---@param m Counter
---@return number
function leaky.delay(m)
  return time_to_drain(m, less(m, m.spent, m.part, m.terms[Term.AtOnce] - 1, 0))
end

---@param m Counter
---@param amount number
---@param receipt Receipt
function leaky.refund(m, amount, receipt)
  give_back(m, amount, receipt.mark == m.expires and m.cost or 0, 0)
end

-- Fixed windows: the tally expires when its window ends, and `part` is the total of the one before
-- if that is kept. For a window from the calendar, the terms have the boundaries around now.

local fixed = {}

---@param m Counter
---@param at number
function fixed.advance(m, at)
  local t, ends, next_ends = m.terms, m.terms[Term.WindowEnd], m.terms[Term.NextWindowEnd]
  if ends > 0 then
    m.period = ends - t[Term.WindowStart]
  else
    ends = at - at % m.period + m.period
    next_ends = ends + m.period
  end
  m.at = at
  if at < m.expires then return end
  -- A sliver just after the last window's end joins the next window.
  local margin = m.expires > 0 and m.expires + t[Term.Sliver] or -m.period
  if ends <= margin then ends = next_ends end
  m.spent, m.part, m.expires = 0, t[Term.KeepsPrevious] == 1 and ends <= margin + m.period and m.spent or 0, ends
end

---@param m Counter
---@return number
function fixed.used(m)
  return m.spent
end

---@param m Counter
---@param cost number
---@return number
function fixed.wait(m, cost)
  return m.spent + cost <= m.count and 0 or m.expires - m.at
end

---@param m Counter
---@param cost number
function fixed.spend(m, cost)
  local spent = m.spent + cost
  m.spent = spent < MAX_SPENT and spent or MAX_SPENT
end

---@param m Counter
---@param amount number
---@param time number
function fixed.spend_earlier(m, amount, time)
  local start = m.expires - m.period
  -- A window with more than a period left began with a sliver.
  if m.at < start then start = m.at - m.terms[Term.Sliver] end
  if time >= start then
    m.spent = max(min(m.spent + amount, MAX_SPENT), 0)
  elseif time >= start - m.period and m.terms[Term.KeepsPrevious] == 1 then
    m.part = max(min(m.part + amount, MAX_SPENT), 0)
  end
end

---@param m Counter
---@param amount number
---@param receipt Receipt
function fixed.refund(m, amount, receipt)
  if receipt.mark == m.expires then
    m.spent = max(m.spent - amount, 0)
  elseif receipt.mark < m.expires and m.expires <= receipt.mark + m.period + m.terms[Term.Sliver] then
    m.part = max(m.part - amount, 0)
  end
end

---@param m Counter
---@param amount number
---@param time number
function fixed.refund_earlier(m, amount, time)
  m.algorithm.spend_earlier(m, -amount, time)
end

-- Sliding windows: `part` is the window before. The tally expires a period after this one ends.

local sliding = { spend = fixed.spend, refund = fixed.refund, refund_earlier = fixed.refund_earlier }

---@param m Counter
---@param at number
function sliding.advance(m, at)
  if at >= m.expires then
    m.spent, m.part, m.expires = 0, 0, at - at % m.period + 2 * m.period
  elseif at + m.period >= m.expires then
    m.spent, m.part, m.expires = 0, m.spent, m.expires + m.period
  end
  m.at = at
end

---@param m Counter
---@return number
function sliding.used(m)
  local fading, rest = mul_div(m.part, m.expires - m.period - m.at, m.period)
  return m.spent + fading + (rest > 0 and 1 or 0)
end

---@param m Counter
---@param cost number
---@return number
function sliding.wait(m, cost)
  if sliding.used(m) + cost <= m.count then return 0 end
  local left, room = m.expires - m.period - m.at, m.count - cost
  if m.spent <= room then return left - mul_div(room - m.spent, m.period, m.part) end
  return left + m.period - mul_div(room, m.period, m.spent)
end

---@param m Counter
---@param amount number
---@param time number
function sliding.spend_earlier(m, amount, time)
  if time >= m.expires - 2 * m.period then
    m.spent = max(min(m.spent + amount, MAX_SPENT), 0)
  elseif time >= m.expires - 3 * m.period then
    m.part = max(min(m.part + amount, MAX_SPENT), 0)
  end
end
