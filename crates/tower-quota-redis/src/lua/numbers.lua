-- Exact whole numbers in Lua's doubles.

local floor, min, max = math.floor, math.min, math.max

-- The memory store has the same two bounds, which keep every figure below 2^53.
local MAX_SPENT = 1e15
local HORIZON = 36525 * 86400 * SECOND

-- The quotient and remainder of a * b / c. A quotient past 2^53 is only approximate.
---@param a number
---@param b number
---@param c number
---@return number
---@return number
local function mul_div(a, b, c)
  local product = a * b
  if product < 2 ^ 52 then
    local rest = product % c
    return (product - rest) / c, rest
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
