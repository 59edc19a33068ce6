//! A [`State`] as bytes: 64-bit little-endian words, without the zero words at the end.
//!
//! Stores keep these, so a word may be added at the end but none may change its meaning.

use std::mem::take;

use super::{Full, Rank, Rare, State};
use crate::algorithm::Log;
use crate::offences::Offences;
use crate::tally::Tally;
use crate::time::Micros;

/// A log with more entries is saved a piece at a time.
const LONG_LOG: usize = 16;
/// Release 0.2 kept usage in this many words, which only the import reads.
const IMPORTED_WORDS: usize = 5;

impl State {
    /// Everything but the queue of waiting requests. The times in it are the store's monotonic
    /// ones, so a store that outlives its process needs a clock that does too.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.to_bytes_with(self.rare().map(|rare| [&rare.log, &rare.settled_log]))
    }

    /// The bytes to save now, and whether they are a piece: only what has changed of a long sliding log.
    pub(crate) fn bytes_to_save(&mut self, allows_pieces: bool) -> (Vec<u8>, bool) {
        let is_long =
            |rare: &Rare| rare.log.entries.len() > LONG_LOG && rare.log.saved_until > Micros::ZERO;
        let saved = match self.rare() {
            Some(rare) if allows_pieces && is_long(rare) => {
                (self.to_bytes_with(Some([&rare.log.changes(), &rare.settled_log.changes()])), true)
            }
            _ => (self.to_bytes(), false),
        };
        if self.rare().is_some() {
            let rare = self.rare_mut();
            rare.log.mark_saved();
            rare.settled_log.mark_saved();
        }
        saved
    }

    /// The state after a save that had only the `changes` of its logs.
    pub(crate) fn with_changes(mut self, mut changes: Self) -> Option<Self> {
        let (old, new) = (self.rare_mut(), changes.rare_mut());
        new.log = take(&mut old.log).with_changes(take(&mut new.log))?;
        new.settled_log = take(&mut old.settled_log).with_changes(take(&mut new.settled_log))?;
        Some(changes)
    }

    fn to_bytes_with(&self, logs: Option<[&Log; 2]>) -> Vec<u8> {
        let words_of = |&Tally { spent, previous, at, expires }: &Tally| {
            [at.0, expires.0, spent as u64, previous, (spent >> 64) as u64]
        };
        let rank = self.read_rank();
        let [a, b, c, d] = rank.generation.to_le_bytes();
        let flags = rank.flags & !Rank::CHANGED;
        let mut words = Vec::with_capacity(6);
        words.push(u64::from_le_bytes([0, rank.share, a, b, c, d, flags, rank.requests]));
        words.extend(words_of(&self.tally()));
        if let Some(record) = self.full() {
            words.extend([record.blocked_until.0, record.in_flight, record.pending]);
            words.extend(words_of(&record.settled));
        }
        if let Some((rare, logs)) = self.rare().zip(logs) {
            for log in logs {
                words.push(log.entries.len() as u64);
                words.extend(log.entries.iter().flat_map(|&(time, cost)| [time.0, cost]));
            }
            words.push(rare.slower.len() as u64);
            words.extend(rare.slower.iter().flat_map(words_of));
            words.push(rare.excused_until.min(self.tally().expires).0);
            words.extend([0; IMPORTED_WORDS]);
            words.extend([rare.offences.count.into(), rare.offences.until.0]);
        }
        words.truncate(words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1));
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    /// Reads what [`State::to_bytes`] wrote. `None` if it cannot have written this.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else { return None };
        let mut words = Words(words.iter());
        let [_, share, a, b, c, d, flags, requests] = words.next().to_le_bytes();
        let (mut state, tally) = (Self::new(u32::from_le_bytes([a, b, c, d])), words.tally()?);
        // Release 0.2 counted no requests, so its units stand in for them.
        let requests = if requests == 0 { tally.units().min(255) as u8 } else { requests };
        *state.rank() = Rank { share, requests, flags: flags & !Rank::CHANGED, ..*state.rank() };
        if words.0.len() > 0 {
            *state.full_mut() = Full {
                rank: *state.rank(),
                blocked_until: Micros(words.next()),
                in_flight: words.amount()?,
                pending: words.amount()?,
                settled: words.tally()?,
                ..Full::default()
            };
        }
        if words.0.len() > 0 {
            *state.rare_mut() = Rare {
                log: words.log()?,
                settled_log: words.log()?,
                slower: (0..words.count()?).map(|_| words.tally()).collect::<Option<_>>()?,
                ..Rare::default()
            };
            // Release 0.2 wrote a later time than the expiry here: until when a metered window was kept.
            let until = Micros(words.next());
            if until > tally.expires {
                state.rank().set_linger(until - tally.expires);
            } else {
                state.rare_mut().excused_until = until;
            }
            for _ in 0..IMPORTED_WORDS {
                words.next();
            }
            state.set_offences(Offences {
                count: words.next().try_into().ok()?,
                until: Micros(words.next()),
            });
        }
        state.set_tally(tally);
        (words.0.len() == 0).then_some(state)
    }
}

struct Words<'a>(std::slice::Iter<'a, [u8; 8]>);

/// Every figure is checked against what the algorithms can make, so that none overflows later.
impl Words<'_> {
    fn next(&mut self) -> u64 {
        self.0.next().map_or(0, |word| u64::from_le_bytes(*word))
    }

    fn amount(&mut self) -> Option<u64> {
        Some(self.next()).filter(|&amount| amount < 1 << 62)
    }

    fn count(&mut self) -> Option<usize> {
        usize::try_from(self.next()).ok().filter(|&count| count <= self.0.len())
    }

    fn tally(&mut self) -> Option<Tally> {
        let (at, expires, low) = (Micros(self.next()), Micros(self.next()), self.next());
        let (previous, high) = (self.amount()?, u32::try_from(self.next()).ok()?);
        Some(Tally { spent: u128::from(high) << 64 | u128::from(low), previous, at, expires })
    }

    fn log(&mut self) -> Option<Log> {
        Log::of((0..self.count()?).map(|_| (Micros(self.next()), self.next())).collect())
    }
}
