-- Every operation on any policy. This is the end of the function `general`, which starts with
-- `numbers.lua` and which a batch of plain admissions never calls.

local ADMIT, PEEK, SETTLE, CANCEL, SPEND, BLOCK, REFUND, RESET, RELEASE, RENEW = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local ADMITTED, COMMITTED, REFUSED, TOO_LARGE, NO_ROOM, STARTS_BLOCK = 1, 2, 3, 4, 5, 6
-- An operation has not run and should be sent again, perhaps with notes; or it has nothing to tell.
local AGAIN, AGAIN_WITH_NOTES, DONE = '\0', '\8', '\7'
local ANSWER = '<Bdddddddddddddd'
local IMPORT_SECONDS = '8640000'
local ALGORITHMS = { bucket, leaky, fixed, sliding, log, slots }

-- Sets what the charge's own policy says: `verdict`, and `time`, its wait or its delay.
---@param c Charge
---@param id string?
---@param arrival number
local function judge(c, id, arrival)
  local algorithm, wait = c.algorithm, nil
  if algorithm == slots then
    c.held, c.ahead = slots.taken(c, id, arrival)
    wait = c.held + c.ahead >= c.capacity and SECOND or 0
  else
    extend_bucket_expiry(c)
    open_key(c)
    if c.cost > c.capacity then
      c.verdict, c.time = TOO_LARGE, 0
      return
    end
    wait = algorithm.wait(c, c.cost)
    if wait > SECOND and c.expects_refunds and pending(c) > 0 and fits_without_pending(c) then wait = SECOND end
  end
  local blocked = states[c.key][BLOCKED] - now
  if wait > 0 or blocked > 0 then
    c.verdict, c.time = REFUSED, max(wait, blocked)
  else
    c.verdict, c.time = ADMITTED, algorithm == leaky and c.cost > 0 and time_to_drain(c, c.spent, c.part) or 0
  end
end

---@param c Charge
---@param id string?
local function commit(c, id)
  c.verdict = COMMITTED
  if c.algorithm == slots then
    slots.hold(c, id)
    c.held = c.held + 1
    return
  end
  local p = states[c.key]
  local tracked = c.refundable and c.cost > 0 and c.terms[TRACKS_PENDING] == 1
  if c.limits_vary then notes.set_aside(c, p) end
  if not c.refundable then
    if tracks_settled(c) then with_settled(c, function(m) m.algorithm.spend(m, c.cost) end) end
  elseif tracked and c.algorithm == bucket and pending(c) == 0 then
    p[6], p[7], p[8], p[9] = p[1], p[2], p[3], p[4]
  end
  c.algorithm.spend(c, c.cost)
  keep(c, 0)
  if tracked then
    local owner = notes.own(c.notes) or { tonumber(ARGV[6]), 0, c.at }
    if owner[SUM] == 0 then table.insert(c.notes.owners, owner) end
    owner[LAST], owner[HOLD_END] = c.at, real_now + HOLD_TIME
    add_pending(c, owner, c.cost)
  end
end

---@param c Charge
local function decline(c)
  local p = states[c.key]
  if c.verdict == REFUSED and c.block_for > 0 and p[BLOCKED] <= now and not fits_without_pending(c) then
    c.time = max(c.block_for, c.time)
    p[BLOCKED], changed[c.key], c.verdict = now + c.time, true, STARTS_BLOCK
  end
end

---@param c Charge
---@param price number
---@param receipt Receipt
---@param time number? When the request ended, unless that is now
local function settle(c, price, receipt, time)
  local cost, repriced = c.cost, price ~= c.cost or not receipt.ran
  if receipt.generation ~= c.notes.reset and receipt.at <= c.notes.reset then
    -- A reset has forgotten the charge, so only a shortfall is left to spend.
    price, receipt.ran, c.cost, c.refundable = max(price - cost, 0), true, 0, false
  end
  local owner = c.refundable and notes.own(c.notes)
  -- If its hold has run out, the charge counts as settled already.
  if not owner or receipt.at < owner[FIRST] then c.refundable = false end
  local function reprice(m)
    if receipt.ran and price >= c.cost then
      m.algorithm.spend_earlier(m, min(price - c.cost, MAX_SPENT), time or m.at)
    else
      m.algorithm.refund(m, c.cost - price, receipt)
    end
  end
  extend_bucket_expiry(c)
  local p = states[c.key]
  local capped = c.algorithm == bucket and pending(c) > 0
  if tracks_settled(c) then
    with_settled(c, c.refundable and function(m)
      m.algorithm.spend_earlier(m, min(price, MAX_SPENT), time or m.at)
    end or reprice)
  end
  if owner and c.refundable then add_pending(c, owner, -c.cost) end
  if repriced then
    open_key(c)
    if c.limits_vary then notes.set_aside(c, p) end
    reprice(c)
    if capped and #c.notes.slower == 0 then bucket.cap(c, p[SETTLED + 1] + p[PENDING], p[SETTLED + 2]) end
    keep(c, 0)
    for _, tally in ipairs(price < c.cost and c.notes.slower or {}) do
      if receipt.at <= tally[3] then
        local m = meter_like(c, unpack(tally))
        reprice(m)
        tally[1], tally[2] = m.spent, m.part
        notes.change(c.notes)
      end
    end
  end
  shorten(c)
  c.cost = cost
end

---@param c Charge
---@param amount number
---@param time number
---@param step 'spend_earlier'|'refund_earlier'
local function change_earlier(c, step, amount, time)
  local function change(m) m.algorithm[step](m, min(amount, MAX_SPENT), time, c.grant_end) end
  extend_bucket_expiry(c)
  open_key(c)
  if c.limits_vary then notes.set_aside(c, states[c.key]) end
  if tracks_settled(c) then with_settled(c, change) end
  change(c)
  keep(c, 0)
end

---@param c Charge
---@param id string?
local function renew(c, id)
  if c.algorithm == slots then return slots.hold(c, id) end
  local owner = notes.own(c.notes)
  if not owner then return end
  owner[HOLD_END] = real_now + HOLD_TIME
  add_pending(c, owner, 0)
end

-- Whether a full server has to turn the charge down, because it would take more memory for good.
---@param c Charge
---@return boolean
local function lacks_room(c)
  return full and c.algorithm ~= slots and (c.is_new or c.algorithm == log)
end

-- Forgets the key's spending and block, and notes the time for the charges still in flight.
---@param c Charge
local function reset(c)
  local p, n = states[c.key], c.notes
  -- A window that has dates closes, so that the next goes by the dates as they are then.
  local keeps_previous = c.terms[KEEPS_PREVIOUS] == 1 and c.terms[WINDOW + 1] == 0
  if keeps_previous then open_key(c) end
  local refundable_until = max(p[4] + kept[c.key], pending(c) > 0 and now + PENDING_GRACE or 0)
  if refundable_until > now then n.reset, n.expires = max(now, n.reset + 1), max(n.expires, refundable_until) end
  n.owners, n.slower = {}, {}
  notes.change(n)
  states[c.key], changed[c.key] = { 0, 0, 0, 0, 0 }, true
  if keeps_previous then
    c.spent = 0
    keep(c, 0)
  end
  if c.algorithm == log then call('DEL', KEYS[c.aux], KEYS[c.aux + (c.block_for > 0 and 1 or 0)]) end
end

-- The verdict, its time, r, t, the period, a receipt, and the key's spending, units in flight,
-- time blocked, units used, previous total and owned sum.
-- A slot's t is its place in the queue.
---@param c Charge
---@param arrival number
---@return string
local function answer(c, arrival)
  local algorithm, refused = c.algorithm, c.verdict == REFUSED or c.verdict == STARTS_BLOCK
  local blocked_for = max(states[c.key][BLOCKED] - now, 0)
  if algorithm == slots then
    local queued = c.queues and call('ZCARD', KEYS[c.aux + 1]) or 0
    local free = blocked_for > 0 and 0 or max(c.capacity - c.held - queued, 0)
    return pack(ANSWER, c.verdict, c.time, free, c.ahead, 0, arrival, 0, 0, 0, 0, 0, 0, c.held + queued, 0, 0)
  end
  local used, held, held_before = algorithm.used(c), leased(c)
  local remaining, span = c.capacity - used, nil
  if refused and blocked_for > 0 or remaining < 0 then remaining = 0 end
  if refused then
    span = c.time
  elseif remaining < c.cost or remaining == 0 then
    span = algorithm.wait(c, min(max(c.cost, 1), c.capacity))
  elseif algorithm == fixed then
    span = c.expires - c.at
  else
    span = time_to_drain(c, remaining, 0)
  end
  return pack(ANSWER, c.verdict, c.time, remaining, span, c.period, c.at, c.expires, c.notes.reset,
    c.spent, c.part, pending(c), blocked_for, max(used - held, 0),
    (c.terms[KEEPS_PREVIOUS] == 1 or algorithm == sliding) and max(c.part - held_before, 0) or 0, owned(c))
end

---@param charges Charge[]
---@param count number
---@param id string?
---@param arrival number
local function admit(charges, count, id, arrival)
  local admitted, patient = true, true
  for index = 1, count do
    local c = charges[index]
    judge(c, id, arrival)
    if c.verdict ~= ADMITTED and not c.shadow then admitted, patient = false, patient and c.queues end
  end
  for index = 1, admitted and full and count or 0 do
    local c = charges[index]
    if c.verdict == ADMITTED and c.cost > 0 and lacks_room(c) then c.verdict, admitted = NO_ROOM, false end
  end
  for index = 1, count do
    local c = charges[index]
    if c.queues then
      if patient and c.verdict == REFUSED and not c.shadow then slots.join(c, id, arrival) else slots.leave(c, id) end
    end
    if admitted and c.verdict == ADMITTED then
      commit(c, id)
    elseif c.algorithm ~= slots then
      decline(c)
    end
  end
end

-- The tables of one operation's charges serve the next as well: making them is the larger cost.
local charges = {}

---@param operation number
---@param first number
---@param count number
---@param id string?
---@param time number
---@param mark number
---@param generation number
---@param amount number
---@param happened number When a change was made, or a block ends; 0 for now
local function run(operation, first, count, id, time, mark, generation, amount, happened)
  local result = DONE
  for index = 1, count do
    local c, cursor = charges[index] or {}, first + 4 * (index - 1)
    local t = terms[input[cursor]]
    c.key, c.aux, c.algorithm = input[cursor + 1], input[cursor + 2] + ARGV[3], ALGORITHMS[t[1]]
    c.shadow, c.refundable, c.queues = t[2] == 1, t[3] == 1, t[4] == 1
    c.count, c.capacity, c.period, c.nominal_period, c.cost, c.block_for = t[5], t[6], t[7], t[7], t[8], t[9]
    c.expects_refunds, c.limits_vary, c.max_queue, c.notes = t[13] == 1, t[14] == 1, t[15], notes.of(input[cursor + 3])
    charges[index], c.terms, c.grant_end, kept[c.key] = c, t, nil, t[LINGER]
    -- The client had this server's time wrong, which the answer corrects.
    if t[WINDOW + 1] > 0 and (now < t[WINDOW] or now >= t[WINDOW + 1]) then result = AGAIN end
    if not states[c.key] then load(c) end
    c.is_new = not (stored[c.key] or changed[c.key] or moved[c.key])
    if t[GRANTS] + t[GRANTS + 2] > 0 then end_grants(c) end
    c.limits_vary = c.limits_vary or states[c.key][BLOCKED] == SHARED
    if c.limits_vary and c.notes.key == 0 then result = AGAIN_WITH_NOTES end
    if operation < RESET and not is_ready(c) then result = AGAIN end
  end

  local c, arrival, no_room = charges[1], time > 0 and time or now, false
  answered = answered + 1
  answers[answered] = result
  if result ~= DONE then return end
  if operation == RELEASE then return slots.release(c, id) end
  if operation == RENEW then return renew(c, id) end
  -- A process that reports on its own charge is alive.
  local own = (operation == SETTLE or operation == CANCEL) and notes.own(c.notes)
  if own then own[HOLD_END] = real_now + HOLD_TIME end
  for index = 1, operation < RESET and count or 0 do settle_for_the_dead(charges[index]) end

  if operation == ADMIT then
    admit(charges, count, id, arrival)
  elseif operation == SETTLE or operation == CANCEL then
    local receipt = { at = time, mark = mark, generation = generation, ran = operation == SETTLE }
    settle(c, amount, receipt, happened > 0 and happened or nil)
  elseif operation == SPEND then
    no_room = lacks_room(c)
    if not no_room then change_earlier(c, 'spend_earlier', amount, happened) end
  elseif operation == REFUND then
    if happened > c.notes.reset then change_earlier(c, 'refund_earlier', amount, happened) end
  elseif operation == BLOCK then
    no_room = full and c.is_new
    if not no_room then states[c.key][BLOCKED], changed[c.key] = max(states[c.key][BLOCKED], happened), true end
  elseif operation == RESET then
    reset(c)
  end
  if operation ~= ADMIT then judge(c, id, now) end
  if no_room then c.verdict = NO_ROOM end
  for index = 1, count do answers[answered + index - 1] = answer(charges[index], arrival) end
  answered = answered + count - 1
end

-- Returns the keys to delete once the states are written.
---@return string[]
local function finish()
  local vacated = {}
  notes.save()
  for key in pairs(changed) do
    local p = states[key]
    -- A charge that outlives its own spending still has to find that it is pending.
    local pending_until = (p[PENDING] or 0) > 0 and now + PENDING_GRACE or 0
    expiries[key] = max(p[4] + kept[key], p[BLOCKED], p[SETTLED + 4] or 0, pending_until)
    stored[key] = pack(p[SETTLED + 1] and LONG or SHORT, unpack(p))
    local old = to_import[key]
    if old and redis.pcall('EXISTS', old[1]) == 0 then call('SETEX', old[1], IMPORT_SECONDS, old[2]) end
    vacated[#vacated + 1] = moved[key]
  end
  return vacated
end

return run, finish
