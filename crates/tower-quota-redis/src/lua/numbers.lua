-- Exact whole numbers in Lua's doubles. Times are microseconds since the Unix epoch.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local call, pack, unpack_from = redis.call, struct.pack, struct.unpack

local SECOND = 1000000
local DAY = 86400 * SECOND
-- The memory store has the same two bounds, which keep every figure below 2^53.
local MAX_SPENT = 1e15
local HORIZON = 36525 * DAY

-- `tostring` keeps 14 digits, and some servers pass a number on with an exponent.
local function digits(number)
  return string.format('%d', number)
end

-- The quotient and remainder of a * b / c. A quotient past 2^53 is only approximate.
local function mul_div(a, b, c)
  local product = a * b
  if product < 2 ^ 52 then
    local quotient = floor(product / c)
    return quotient, product - quotient * c
  end
  local quotient, rest, step, step_rest = 0, 0, floor(a / c), a % c
  while b > 0 do
    if b % 2 == 1 then
      quotient, rest = quotient + step, rest + step_rest
      if rest >= c then quotient, rest = quotient + 1, rest - c end
    end
    step, step_rest, b = step * 2, step_rest * 2, floor(b / 2)
    if step_rest >= c then step, step_rest = step + 1, step_rest - c end
  end
  return quotient, rest
end

local function days_before(year)
  local past = year - 1
  return 365 * (year - 1970) + floor(past / 4) - floor(past / 100) + floor(past / 400) - 477
end

-- When the calendar month around `time` starts and ends.
local function month_around(time)
  local day = floor(time / DAY)
  local year = 1970 + floor(day / 366)
  while days_before(year + 1) <= day do year = year + 1 end
  local first = days_before(year)
  local february = days_before(year + 1) - first - 337
  for _, length in ipairs({ 31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }) do
    if day < first + length then return first * DAY, (first + length) * DAY end
    first = first + length
  end
end

-- ARGV[2] is the time for tests and simulations. Their keys outlive it, since it may stand still.
local now, grace = tonumber(ARGV[2]), 3600000
if not now then
  local time = call('TIME')
  now, grace = time[1] * SECOND + time[2], 0
end

local function lifetime(expires)
  return digits(max(ceil((expires - now) / 1000), 1) + grace)
end
