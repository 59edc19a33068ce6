-- One batch of operations, each as atomic as if it ran alone. `script.rs` joins these files, `packing.rs` packs
-- the input and `answers.rs` reads the answers. `protocol.rs` defines the names with a capital letter and a dot, and
-- says what each field holds. Times are microseconds since the Unix epoch.
--
-- Each key that holds a value is read once, and written once if it has changed. The journal keeps this call's
-- number and answers for `recall.lua`.
--
-- Calling `ipairs`, `min`, `max` or `floor` is slow, so the busiest lines count and compare by themselves.

local call, pack, unpack_from = redis.call, struct.pack, struct.unpack
local SECOND = 1000000

-- `tostring` keeps 14 digits, and some servers pass a number on with an exponent.
---@param number number
---@return string
local function digits(number)
  return string.format('%d', number)
end

-- A simulation's keys outlive its time, since that may stand still.
local now, grace = tonumber(ARGV[Argv.Now]) or 0, 3600
if now == 0 then
  local time = call('TIME')
  now, grace = time[1] * SECOND + time[2], 0
end

-- Seconds from now, rounded up, and to a minute once they are above one: formatting is slow, and a
-- batch then has few different ones.
local lifetimes = {}
---@param expires number
---@return string seconds
---@return number above The same seconds serve any expiry above this
---@return number up_to and up to this
local function lifetime(expires)
  local span = expires - now
  local step = span > 60 * SECOND and 60 * SECOND or SECOND
  span = span + -span % step
  local text = lifetimes[span]
  if not text then
    text = digits(span / SECOND + grace)
    lifetimes[span] = text
  end
  return text, now + span - step, now + span
end

-- A state is spent, part, at, expires and the end of its block. It may go on with a second
-- tally, of settled spending alone, and the sum of a token bucket's refundable charges.
-- Changing this needs a new layout in key names.
-- In place of a block's end, this long-past time marks a bucket that several limits spend from.
local SHARED = 1
local SHORT, LONG = '<ddddd', '<dddddddddd'

local input, terms = cmsgpack.unpack(ARGV[Argv.Operations]), cmsgpack.unpack(ARGV[Argv.Terms])
local values = tonumber(ARGV[Argv.Values])
local stored = call('MGET', unpack(KEYS, 1, values))
-- By key: the numbers of states that have been unpacked, and the expiry of changed ones.
local states, expiries = {}, {}
local answers, answered = { pack('<c8c1d', ARGV[Argv.Number], 'D', now) }, 1

local journal, JOURNAL_SECONDS = KEYS[values], '86400'
if stored[values] == 'closed' then return '' end
-- A server checks `maxmemory` only at a script's first write, so that write tells whether it is
-- full. If so, a DEL lifts the check, and this call adds no new key's state.
local refusal = redis.pcall('SETEX', journal, JOURNAL_SECONDS, ARGV[Argv.Number] .. 'S').err
local full, holds_slots = refusal ~= nil, false
if refusal then
  if not string.find(refusal, 'OOM', 1, true) then return { err = refusal } end
  call('DEL', journal)
  call('SETEX', journal, JOURNAL_SECONDS, ARGV[Argv.Number] .. 'S')
end
