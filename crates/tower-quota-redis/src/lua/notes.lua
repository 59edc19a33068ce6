-- What is kept of a key beyond its tallies. Few keys need it, so it has a Redis key of its own, `:notes`.
--
-- The value is the time of the last reset, an expiry, and the number of owners; then each owner;
-- then each tally that a slower limit has left; then, if it is to come, the time before which no block
-- starts. An owner is a process with refundable charges in
-- flight: its name, their sum, the times of the first and the last, and the end of its hold.
--
-- A key's offences stand among the tallies, as their count, the time at which they are forgotten and two zeros.
-- So does its last unblock, as two zeros, its time and a zero. Release 0.2 takes both for tallies that have expired.

---@class Notes
---@field key integer 0 where the charge has no use for notes
---@field reset number
---@field unblocked number
---@field expires number
---@field excused number
---@field offences number
---@field offences_until number
---@field owners number[][]
---@field slower number[][]

local MAX_SLOWER = 4
local NAME, SUM, FIRST, LAST, HOLD_END = 1, 2, 3, 4, 5
-- A process renews each hold every second.
local HOLD_TIME = 5 * SECOND
local process = tonumber(ARGV[Argv.Process])
local notes, all_notes, changed_notes = {}, {}, {}

-- Owners live and die in real time, even in a simulation.
local real_now = now
if grace > 0 then
  local time = call('TIME')
  real_now = time[1] * SECOND + time[2]
end

---@param key integer
---@return Notes
function notes.of(key)
  if all_notes[key] then return all_notes[key] end
  local n = { key = key, reset = 0, unblocked = 0, expires = 0, excused = 0, offences = 0, offences_until = 0, owners = {}, slower = {} }
  local value = stored[key]
  if value and #value >= 24 then
    local reset, expires, owners, start = unpack_from('<ddd', value)
    n.reset, n.expires = reset, expires
    while start + 39 <= #value and #n.owners < owners do
      n.owners[#n.owners + 1], start = { unpack_from('<ddddd', value, start) }, start + 40
    end
    for place = start, #value - 31, 32 do
      local tally = { unpack_from('<dddd', value, place) }
      if tally[State.Expires] > now then n.slower[#n.slower + 1] = tally end
      if tally[State.Expires] == 0 and tally[2] > now then n.offences, n.offences_until = tally[1], tally[2] end
      if tally[State.Expires] == 0 and tally[3] > 0 then n.unblocked = tally[3] end
    end
    if (#value - start + 1) % 32 == 8 then n.excused = unpack_from('<d', value, #value - 7) end
  end
  all_notes[key] = n
  return n
end

---@param n Notes
function notes.change(n)
  if n.key > 0 then changed_notes[n.key] = n end
end

-- This process's entry among the owners, if it has one.
---@param n Notes
---@return number[]?
function notes.own(n)
  for index = 1, #n.owners do
    local owner = n.owners[index]
    if owner[NAME] == process and owner[SUM] > 0 then return owner end
  end
end

-- Keeps the tally `p`, if a write under the limit of `c` would erase a slower limit's spending.
-- Open the key first, since this can drop tallies that still count for `c`.
---@param c Charge
---@param p number[]
function notes.save_slower_plans_bucket(c, p)
  p[State.Blocked] = p[State.Blocked] > now and p[State.Blocked] or SHARED
  if p[State.Expires] <= max(now, p[State.At] + time_to_drain(c, p[State.Spent], p[State.Part])) then return end
  local kept = {}
  for _, earlier in ipairs(c.notes.slower) do
    if earlier[State.Expires] > p[State.Expires] and #kept < MAX_SLOWER - 1 then kept[#kept + 1] = earlier end
  end
  kept[#kept + 1] = { p[State.Spent], p[State.Part], p[State.At], p[State.Expires] }
  c.notes.slower = kept
  notes.change(c.notes)
end

-- Lets no refusal start a block before `time`.
---@param n Notes
---@param time number
function notes.excuse(n, time)
  n.excused = max(n.excused, time)
  notes.change(n)
end

---@param n Notes
---@param count number
---@param time number When they are forgotten
function notes.set_offences(n, count, time)
  n.offences, n.offences_until = count, time
  notes.change(n)
end

function notes.save()
  for key, n in pairs(changed_notes) do
    local pieces = { '' }
    for _, owner in ipairs(n.owners) do
      if owner[SUM] > 0 then pieces[#pieces + 1] = pack('<ddddd', unpack(owner)) end
    end
    local expires = (n.reset > 0 or n.unblocked > 0 or #pieces > 1) and n.expires or 0
    pieces[1] = pack('<ddd', n.reset, n.expires, #pieces - 1)
    for _, tally in ipairs(n.slower) do
      pieces[#pieces + 1], expires = pack('<dddd', unpack(tally)), max(expires, tally[State.Expires])
    end
    if n.offences_until > now then
      pieces[#pieces + 1], expires = pack('<dddd', n.offences, n.offences_until, 0, 0), max(expires, n.offences_until)
    end
    if n.unblocked > 0 then pieces[#pieces + 1] = pack('<dddd', 0, 0, n.unblocked, 0) end
    if n.excused > now then pieces[#pieces + 1], expires = pack('<d', n.excused), max(expires, n.excused) end
    if stored[key] or expires > now then stored[key], expiries[key] = table.concat(pieces), expires end
  end
end
