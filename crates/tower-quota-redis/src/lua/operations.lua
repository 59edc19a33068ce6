-- Every operation on any policy. This is the end of the function `general`, which starts with
-- `numbers.lua` and which a batch of plain admissions never calls.

local ANSWER = '<B' .. string.rep('d', Field.LEN)
local IMPORT_SECONDS = '8640000'
local MAX_OFFENCES = 65535
local ALGORITHMS = {
  [Kind.Bucket] = bucket, [Kind.Leaky] = leaky, [Kind.Fixed] = fixed,
  [Kind.Sliding] = sliding, [Kind.Log] = log, [Kind.Slots] = slots,
}

-- Sets what the charge's own policy says: `verdict`, and `time`, its wait or its delay.
---@param c Charge
---@param id string?
---@param arrival number
local function judge(c, id, arrival)
  local algorithm, wait = c.algorithm, nil
  c.awaits_refunds = false
  if algorithm == slots then
    c.held, c.ahead = slots.taken(c, id, arrival)
    wait = c.held + c.ahead >= c.capacity and SECOND or 0
  else
    extend_bucket_expiry(c)
    open_key(c)
    if c.cost > c.capacity then
      c.verdict, c.time = Code.TooLarge, 0
      return
    end
    wait = algorithm.wait(c, c.cost)
    c.awaits_refunds = wait > 0 and c.expects_refunds and pending(c) > 0 and fits_without_pending(c)
    if c.awaits_refunds then wait = min(wait, SECOND) end
  end
  local blocked = states[c.key][State.Blocked] - now
  if wait > 0 or blocked > 0 then
    c.verdict, c.time = Code.Refused, wait > blocked and wait or blocked
  else
    c.verdict, c.time = Code.Admitted, algorithm == leaky and c.cost > 0 and leaky.delay(c) or 0
  end
end

---@param c Charge
---@param id string?
local function commit(c, id)
  c.verdict = Code.Committed
  if c.algorithm == slots then
    slots.hold(c, id)
    c.held = c.held + 1
    return
  end
  local p = states[c.key]
  local tracked = c.refundable and c.cost > 0 and c.terms[Term.TracksPending] == 1
  if c.limits_vary then notes.save_slower_plans_bucket(c, p) end
  if not c.refundable then
    if tracks_settled(c) then with_settled(c, function(m) m.algorithm.spend(m, c.cost) end) end
  elseif tracked and c.algorithm == bucket and pending(c) == 0 then
    for field = State.Spent, State.Expires do p[SETTLED + field] = p[field] end
  end
  c.algorithm.spend(c, c.cost)
  keep(c, 0)
  if tracked then
    local owner = notes.own(c.notes) or { process, 0, c.at, 0, 0 }
    if owner[SUM] == 0 then c.notes.owners[#c.notes.owners + 1] = owner end
    owner[LAST], owner[HOLD_END] = c.at, real_now + HOLD_TIME
    add_pending(c, owner, c.cost)
  end
end

-- A wait that never ends starts no block, since no grant could lift that.
---@param c Charge
local function decline(c)
  local p, n, later = states[c.key], c.notes, c.terms[Term.LaterBlocks]
  local may_block = c.block_for > 0 and p[State.Blocked] <= now and n.excused <= now and c.time <= HORIZON
  if c.verdict == Code.Refused and may_block and not fits_without_pending(c) then
    c.time = max(later ~= 0 and later[min(n.offences, #later)] or c.block_for, c.time)
    if later ~= 0 then notes.set_offences(n, min(n.offences + 1, MAX_OFFENCES), now + c.time + c.terms[Term.ForgetAfter]) end
    p[State.Blocked], changed[c.key], c.verdict = now + c.time, true, Code.StartsBlock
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
    if c.limits_vary then notes.save_slower_plans_bucket(c, p) end
    reprice(c)
    if capped and #c.notes.slower == 0 then bucket.cap(c, p[SETTLED + State.Spent] + p[PENDING], p[SETTLED + State.Part]) end
    keep(c, 0)
    for index = 1, #c.notes.slower do
      local tally = c.notes.slower[index]
      if price < c.cost and receipt.at <= tally[State.At] then
        local m = counter_like(c, unpack(tally))
        reprice(m)
        tally[State.Spent], tally[State.Part] = m.spent, m.part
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
  if c.limits_vary then notes.save_slower_plans_bucket(c, states[c.key]) end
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

-- Forgets the key's spending, block and offences, and notes the time: for the charges still in flight, and for the
-- instances that remember the spending, although this server may have lost it.
---@param c Charge
---@param remembered_until number
---@param at number? When it was first done, if this repeats a reset that may have been lost
local function reset(c, remembered_until, at)
  local p, n = states[c.key], c.notes
  -- The list of resets has a slightly later time than the key, hence the second.
  if at and at <= n.reset + SECOND then return end
  if at and p[State.At] > at then
    n.reset, n.expires = at, max(n.expires, remembered_until)
    return notes.change(n)
  end
  -- A window that has dates closes, so that the next goes by the dates as they are then.
  local keeps_previous = c.terms[Term.KeepsPrevious] == 1 and c.terms[Term.WindowEnd] == 0
  if keeps_previous then open_key(c) end
  local refundable_until = max(p[State.Expires] + kept[c.key], pending(c) > 0 and now + PENDING_GRACE or 0)
  if c.algorithm ~= slots then n.reset, n.expires = at or max(now, n.reset + 1), max(n.expires, refundable_until, remembered_until) end
  n.owners, n.slower, n.excused = {}, {}, 0
  notes.set_offences(n, 0, 0)
  states[c.key], changed[c.key] = { 0, 0, 0, 0, 0 }, true
  if keeps_previous then
    c.spent = 0
    keep(c, 0)
  end
  if c.algorithm == log then call('DEL', KEYS[c.aux], KEYS[c.aux + (c.block_for > 0 and 1 or 0)]) end
end

-- Lifts the key's block and forgets its offences. As for a reset, the time is noted, so that no instance writes them back.
---@param c Charge
---@param remembered_until number
---@param at number? When it was first done, if this repeats an unblock that may have been lost
local function unblock(c, remembered_until, at)
  local p, n = states[c.key], c.notes
  if at and at <= n.unblocked + SECOND then return end
  n.unblocked, n.expires = at or now, max(n.expires, remembered_until)
  notes.change(n)
  -- The key has spent since, so any block that it has is a later one.
  if at and p[State.At] > at then return end
  if p[State.Blocked] > now then p[State.Blocked], changed[c.key] = now, true end
  notes.set_offences(n, 0, 0)
end

-- The fields of one answer. The table serves the next as well.
local fields = {}

---@param c Charge
---@param arrival number
---@return string
local function answer(c, arrival)
  local algorithm, refused = c.algorithm, c.verdict == Code.Refused or c.verdict == Code.StartsBlock
  local blocked_for = states[c.key][State.Blocked] - now
  if blocked_for < 0 then blocked_for = 0 end
  if algorithm == slots then
    local queued = c.queues and call('ZCARD', KEYS[c.aux + 1]) or 0
    local free = blocked_for > 0 and 0 or max(c.capacity - c.held - queued, 0)
    for field = 1, Field.LEN do fields[field] = 0 end
    fields[Field.Time], fields[Field.Remaining], fields[Field.Reset] = c.time, free, c.ahead
    fields[Field.At], fields[Field.Used] = arrival, c.held + queued
    return pack(ANSWER, c.verdict, unpack(fields))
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
  local f, has_previous = fields, c.terms[Term.KeepsPrevious] == 1 or algorithm == sliding
  f[Field.Time], f[Field.Remaining], f[Field.Reset], f[Field.Period] = c.time, remaining, span, c.period
  f[Field.At], f[Field.Expires], f[Field.Generation] = c.at, c.expires, c.notes.reset
  f[Field.Spent], f[Field.Part], f[Field.InFlight], f[Field.BlockedFor] = c.spent, c.part, pending(c), blocked_for
  f[Field.Used], f[Field.Owned] = used > held and used - held or 0, owned(c)
  f[Field.Previous] = has_previous and c.part > held_before and c.part - held_before or 0
  local grows = c.terms[Term.LaterBlocks] ~= 0
  f[Field.Offences], f[Field.OffencesUntil] = grows and c.notes.offences or 0, grows and c.notes.offences_until or 0
  local is_held_up = c.verdict == Code.Refused and c.awaits_refunds and blocked_for == 0
  return pack(ANSWER, is_held_up and Code.AwaitsRefunds or c.verdict, unpack(f))
end

---@param charges Charge[]
---@param count number
---@param id string?
---@param arrival number
local function admit(charges, count, id, arrival)
  local admitted, may_queue = true, true
  for index = 1, count do
    local c = charges[index]
    judge(c, id, arrival)
    if c.verdict ~= Code.Admitted and not c.shadow then admitted, may_queue = false, may_queue and c.queues end
  end
  if admitted and full then
    for index = 1, count do
      local c = charges[index]
      if c.verdict == Code.Admitted and c.cost > 0 and lacks_room(c) then c.verdict, admitted = Code.NoRoom, false end
    end
  end
  for index = 1, count do
    local c = charges[index]
    if c.queues then
      if may_queue and c.verdict == Code.Refused and not c.shadow then slots.join(c, id, arrival) else slots.leave(c, id) end
    end
    if admitted and c.verdict == Code.Admitted then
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
---@param happened number As `Detail.Happened`
local function run(operation, first, count, id, time, mark, generation, amount, happened)
  local result = Code.Done
  for index = 1, count do
    local c, cursor = charges[index] or {}, first + Part.LEN * (index - 1)
    local t = terms[input[cursor + Part.Terms]]
    if c.terms ~= t then
      charges[index], c.terms, c.algorithm = c, t, ALGORITHMS[t[Term.Kind]]
      c.shadow, c.queues, c.expects_refunds = t[Term.Shadow] == 1, t[Term.Queues] == 1, t[Term.ExpectsRefunds] == 1
      c.count, c.block_for = t[Term.Count], t[Term.BlockFor]
      c.nominal_period, c.max_queue = t[Term.Period], t[Term.MaxQueue]
    end
    local key = input[cursor + Part.Value]
    c.key, c.aux, c.notes = key, input[cursor + Part.Sets] + values, notes.of(input[cursor + Part.Notes])
    -- An operation can change these.
    c.refundable, c.capacity, c.period, c.grant_end = t[Term.Refundable] == 1, t[Term.Capacity], t[Term.Period], nil
    c.cost, kept[key] = t[Term.Cost], t[Term.Linger]
    -- The client had this server's time wrong, which the answer corrects.
    if t[Term.WindowEnd] > 0 and (now < t[Term.WindowStart] or now >= t[Term.WindowEnd]) then result = Code.Again end
    if not states[key] then load(c) end
    c.is_new = not (stored[key] or changed[key] or moved[key])
    if t[Term.EndedGrant] + t[Term.OpenGrant] > 0 then end_grants(c) end
    c.limits_vary = t[Term.LimitsVary] == 1 or states[key][State.Blocked] == SHARED
    if c.limits_vary and c.notes.key == 0 then result = Code.AgainWithNotes end
    if operation < Op.Reset and c.algorithm == log and not is_ready(c) then result = Code.Again end
  end

  local c, arrival, no_room = charges[1], time > 0 and time or now, false
  answered = answered + 1
  if result ~= Code.Done or operation == Op.Release or operation == Op.Renew then answers[answered] = string.char(result) end
  if result ~= Code.Done then return end
  if operation == Op.Release then return slots.release(c, id) end
  if operation == Op.Renew then return renew(c, id) end
  -- A process that reports on its own charge is alive.
  local own = (operation == Op.Settle or operation == Op.Cancel) and notes.own(c.notes)
  if own then own[HOLD_END] = real_now + HOLD_TIME end
  if operation < Op.Reset then
    for index = 1, count do settle_dead_owners(charges[index]) end
  end

  if operation == Op.Admit then
    admit(charges, count, id, arrival)
  elseif operation == Op.Settle or operation == Op.Cancel then
    local receipt = { at = time, mark = mark, generation = generation, ran = operation == Op.Settle }
    settle(c, amount, receipt, happened > 0 and happened or nil)
  elseif operation == Op.Spend then
    no_room = lacks_room(c)
    if not no_room then change_earlier(c, 'spend_earlier', amount, happened) end
  elseif operation == Op.Refund then
    if happened > c.notes.reset then change_earlier(c, 'refund_earlier', amount, happened) end
  elseif operation == Op.Block then
    no_room = full and c.is_new
    -- A block that has waited in a backlog can be older than the reset or unblock that lifted it.
    if not no_room and time >= max(c.notes.reset, c.notes.unblocked) then
      states[c.key][State.Blocked], changed[c.key] = max(states[c.key][State.Blocked], happened), true
    end
  elseif operation == Op.Unblock then
    unblock(c, happened, time > 0 and time or nil)
  elseif operation == Op.Excuse then
    notes.excuse(c.notes, happened)
  elseif operation == Op.Offences then
    local n = c.notes
    no_room = full and c.is_new and not stored[n.key]
    if not no_room and time > n.reset and time >= n.unblocked and happened > now then
      notes.set_offences(n, max(n.offences, amount), max(n.offences_until, happened))
    end
  elseif operation == Op.Restore then
    no_room = lacks_room(c)
    if not no_room then restore(c, { amount, generation, time, mark }, happened, (unpack_from('>I8', id))) end
  elseif operation == Op.Reset then
    reset(c, happened, time > 0 and time or nil)
  end
  if operation ~= Op.Admit then judge(c, id, now) end
  if no_room then c.verdict = Code.NoRoom end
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
    expiries[key] = max(p[State.Expires] + kept[key], p[State.Blocked], p[SETTLED + State.Expires] or 0, pending_until)
    stored[key] = pack(p[SETTLED + State.Spent] and LONG or SHORT, unpack(p))
    local old = to_import[key]
    if old and redis.pcall('EXISTS', old[1]) == 0 then call('SETEX', old[1], IMPORT_SECONDS, old[2]) end
    if moved[key] then vacated[#vacated + 1] = moved[key] end
  end
  return vacated
end

return run, finish
