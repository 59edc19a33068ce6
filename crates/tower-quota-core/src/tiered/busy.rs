//! Finding the keys that are worth a lease: those with 16 requests on this instance in a quarter of a second.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::milliseconds;
use crate::charge::Charge;
use crate::time::Micros;

pub(super) const BUSY_REQUESTS: u64 = 16;
const BUSY_TIME: Micros = Micros(250_000);
const COUNTERS: usize = 4096;

/// A fixed table of counters. Where keys collide, the others' requests count down the owner's, so the busiest wins.
///
/// From the top, a counter has 24 bits of its key's hash, 32 of the milliseconds at its first request, and 8 of count.
#[derive(Default)]
pub(super) struct BusyKeys(OnceLock<Box<[AtomicU64]>>);

impl BusyKeys {
    /// Counts a request. If that makes its key busy, returns how long the key took for its [`BUSY_REQUESTS`].
    pub(super) fn count(&self, charge: &Charge, now: Micros) -> Option<Micros> {
        let counters = self.0.get_or_init(|| (0..COUNTERS).map(|_| 0.into()).collect());
        let hash = charge.key.0[0].wrapping_add(charge.policy as u64);
        let (counter, tag) = (&counters[hash as usize % COUNTERS], hash >> 40);
        let bits = counter.load(Relaxed);
        let (owner, started, count) = (bits >> 40, (bits >> 8) as u32, bits & 0xff);
        let elapsed = Micros(u64::from(milliseconds(now).wrapping_sub(started)) * 1000);
        if count == 0 || elapsed > BUSY_TIME {
            counter.store(tag << 40 | u64::from(milliseconds(now)) << 8 | 1, Relaxed);
        } else if owner != tag {
            counter.store(bits - 1, Relaxed);
        } else if count + 1 < BUSY_REQUESTS {
            counter.store(bits + 1, Relaxed);
        } else {
            counter.store(0, Relaxed);
            return Some(elapsed);
        }
        None
    }
}
