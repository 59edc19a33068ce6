-- Concurrency. `c.aux` is the index of a sorted set of holds by expiry. A policy with a queue has
-- two more after it: waiters by arrival, and the same waiters by expiry.

---@class Charge: Counter
---@field nominal_period number 0 for a month, where `period` becomes this month's length
---@field block_for number
---@field shadow boolean
---@field refundable boolean
---@field expects_refunds boolean
---@field limits_vary boolean
---@field notes Notes
---@field queues boolean
---@field max_queue number
---@field verdict number
---@field awaits_refunds boolean Only charges in flight keep its cost from fitting
---@field time number
---@field held number
---@field ahead number
---@field grant_end number? When the grant ended that its limit still includes
---@field is_new boolean Redis has no state for it

local slots = {}

---@param key string
---@param score number
---@param id string?
local function put(key, score, id)
  call('ZADD', key, digits(score), id)
  call('EXPIRE', key, (lifetime(now + HOLD_TIME)))
end

---@param c Charge
---@param id string?
function slots.hold(c, id)
  holds_slots = true
  put(KEYS[c.aux], now + HOLD_TIME, id)
end

---@param c Charge
---@param id string?
---@param arrival number
function slots.join(c, id, arrival)
  if call('ZCARD', KEYS[c.aux + 1]) >= c.max_queue and not call('ZSCORE', KEYS[c.aux + 1], id) then
    c.ahead = c.max_queue
    return
  end
  put(KEYS[c.aux + 1], arrival, id)
  put(KEYS[c.aux + 2], now + HOLD_TIME, id)
end

---@param c Charge
---@param id string?
function slots.leave(c, id)
  if c.queues and call('ZREM', KEYS[c.aux + 1], id) == 1 then call('ZREM', KEYS[c.aux + 2], id) end
end

---@param c Charge
---@param id string?
function slots.release(c, id)
  call('ZREM', KEYS[c.aux], id)
  slots.leave(c, id)
end

-- How many slots are held, and how many waiters came before `id`.
---@param c Charge
---@param id string?
---@param arrival number
---@return number
---@return number
function slots.taken(c, id, arrival)
  local time = digits(now)
  call('ZREMRANGEBYSCORE', KEYS[c.aux], '-inf', time)
  local held = call('ZCARD', KEYS[c.aux])
  if not c.queues then return held, 0 end
  for _, dead in ipairs(call('ZRANGEBYSCORE', KEYS[c.aux + 2], '-inf', time)) do
    call('ZREM', KEYS[c.aux + 1], dead)
    call('ZREM', KEYS[c.aux + 2], dead)
  end
  local queue = KEYS[c.aux + 1]
  return held, call('ZRANK', queue, id) or call('ZCOUNT', queue, '-inf', digits(arrival))
end
