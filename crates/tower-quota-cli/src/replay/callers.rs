//! Each caller's requests, refusals and peak.
//!
//! There can be as many callers as lines, so nothing is kept for a caller in memory. Charges are
//! sorted by key instead, and one caller is summed up at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use serde::{Deserialize, Serialize};
use tower_quota::Policy;
use tower_quota::store::{Charge, Micros};

use super::peak::{Gauge, Logged, Peak};
use crate::Error;
use crate::sorter::Sorter;

const HARDEST_HIT: usize = 5;
const BATCH: usize = 2048;

/// Gathers events, and sends them to a thread that sorts and counts them.
#[derive(Default)]
pub(super) struct Callers {
    waiting: Vec<Keyed>,
    thread: Option<(SyncSender<Vec<Keyed>>, JoinHandle<Counted>)>,
}

/// An event with its key and its policy.
type Keyed = (u64, usize, Event);
type Counted = Result<Vec<Counts>, String>;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Event {
    /// `place` is the request's, in order of time.
    Charge {
        place: u64,
        time: u64,
        status: Option<u16>,
        duration: u64,
        cost: u64,
        is_refused: bool,
    },
    /// An earlier charge has waited in a queue, and is now refused.
    Refusal,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Caller {
    /// The place of its first request.
    pub(super) first: u64,
    pub(super) requests: u64,
    pub(super) refused: u64,
}

/// All the callers of one policy.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) matched: u64,
    pub(super) refused: u64,
    pub(super) affected: u64,
    /// How many callers have each lowest count.
    pub(super) peaks: BTreeMap<u64, u64>,
    pub(super) hardest_hit: Vec<Caller>,
    /// A bit for each request, set if it is a caller's first.
    firsts: Vec<u64>,
}

impl Callers {
    pub(super) fn new(policies: Vec<Policy>) -> Self {
        let (sender, events) = mpsc::sync_channel(128);
        let thread = thread::spawn(move || {
            count(events.into_iter().flatten(), &policies).map_err(|error| error.to_string())
        });
        Self { waiting: Vec::new(), thread: Some((sender, thread)) }
    }

    pub(super) fn charge(&mut self, charge: &Charge, place: u64, logged: Logged, is_refused: bool) {
        let Logged { time, status, duration, .. } = logged;
        self.push(
            charge,
            Event::Charge {
                place,
                time: time.0,
                status,
                duration: duration.0,
                cost: charge.cost,
                is_refused,
            },
        );
    }

    pub(super) fn refuse_later(&mut self, charge: &Charge) {
        self.push(charge, Event::Refusal);
    }

    fn push(&mut self, charge: &Charge, event: Event) {
        self.waiting.push((
            charge.key.0[0].wrapping_add(charge.policy as u64),
            charge.policy,
            event,
        ));
        if self.waiting.len() >= BATCH {
            self.send();
        }
    }

    /// If the thread has failed, `count` says why.
    fn send(&mut self) {
        // One copy is much cheaper than many small writes to memory that the other thread has read.
        let events = self.waiting.clone();
        self.waiting.clear();
        if let Some((sender, _)) = &self.thread {
            let _ = sender.send(events);
        }
    }

    pub(super) fn count(mut self) -> Result<Vec<Counts>, Error> {
        self.send();
        let Some((sender, thread)) = self.thread else { return Ok(Vec::new()) };
        drop(sender);
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }
}

fn count(events: impl Iterator<Item = Keyed>, policies: &[Policy]) -> Result<Vec<Counts>, Error> {
    let mut sorted = Sorter::default();
    for (key, policy, event) in events {
        sorted.push(key, &(policy, event))?;
    }
    let gauges: Vec<_> = policies.iter().map(Gauge::new).collect();
    let mut all: Vec<_> = policies.iter().map(|_| Counts::default()).collect();
    let (mut current, mut caller, mut peak) =
        (None::<(u64, usize)>, Caller::default(), Peak::default());
    sorted.for_each(|key, bytes| {
        let (policy, event): (usize, Event) = postcard::from_bytes(bytes)?;
        if let Some((last_key, last_policy)) = current
            && (last_key, last_policy) != (key, policy)
        {
            all[last_policy].add(std::mem::take(&mut caller), peak.take());
        }
        current = Some((key, policy));
        match event {
            Event::Charge { place, time, status, duration, cost, is_refused } => {
                if caller.requests == 0 {
                    caller.first = place;
                }
                caller.requests += 1;
                caller.refused += u64::from(is_refused);
                peak.add(
                    &gauges[policy],
                    Logged {
                        time: Micros(time),
                        status,
                        duration: Micros(duration),
                        ..Logged::default()
                    },
                    cost,
                );
            }
            Event::Refusal => caller.refused += 1,
        }
        Ok(())
    })?;
    if let Some((_, policy)) = current {
        all[policy].add(caller, peak.take());
    }
    Ok(all)
}

impl Counts {
    fn add(&mut self, caller: Caller, peak: u64) {
        self.matched += caller.requests;
        self.refused += caller.refused;
        *self.peaks.entry(peak.max(1)).or_default() += 1;
        let word = (caller.first / 64) as usize;
        self.firsts.resize(self.firsts.len().max(word + 1), 0);
        self.firsts[word] |= 1 << (caller.first % 64);
        if caller.refused > 0 {
            self.affected += 1;
            self.hardest_hit.push(caller);
            self.hardest_hit.sort_by_key(|caller| (Reverse(caller.refused), caller.first));
            self.hardest_hit.truncate(HARDEST_HIT);
        }
    }

    /// Callers are numbered from 1, in the order of their first requests.
    pub(super) fn number(&self, caller: &Caller) -> u64 {
        let word = (caller.first / 64) as usize;
        let partial = self.firsts[word] << (63 - caller.first % 64);
        self.firsts[..word].iter().chain([&partial]).map(|bits| u64::from(bits.count_ones())).sum()
    }
}
