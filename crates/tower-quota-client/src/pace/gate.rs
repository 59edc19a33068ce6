//! What holds a request up.

use std::time::Duration;

use tower_quota_core::Micros;

/// How long a request that is finding out about a limit holds up those behind it.
pub(super) const PROBE: Micros = Micros::SECOND;

/// Why a request may not go yet. Ask again at `until`, or when anything comes back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hold {
    pub(crate) until: Micros,
    /// The server has said that nothing fits before then. Otherwise this is caution.
    pub(crate) certain: bool,
    pub(crate) policy: Option<String>,
    pub(crate) reason: Option<String>,
    pub(crate) remaining: Option<u64>,
}

impl Hold {
    /// The time until it ends, if that is known.
    pub(crate) fn reset(&self, now: Micros) -> Option<Duration> {
        self.certain.then(|| (self.until - now).into())
    }
}

pub(super) type Clearance = Result<(), Hold>;

/// A wait that the server has named.
pub(super) fn not_before(until: Micros, now: Micros) -> Clearance {
    if now < until { Err(Hold { until, certain: true, ..Hold::default() }) } else { Ok(()) }
}

/// A wait of our own choice, which never makes a request give up ahead of time.
pub(super) fn cautiously_not_before(until: Micros, now: Micros) -> Clearance {
    not_before(until, now).map_err(|hold| Hold { certain: false, ..hold })
}

/// The waits that refusals have set.
#[derive(Debug, Default)]
pub(super) struct Pause {
    for_paid: Wait,
    /// A spent quota still admits what costs nothing.
    for_free: Wait,
}

#[derive(Debug, Default)]
struct Wait {
    hold: Hold,
    /// It is believed until then at the most.
    forgotten: Micros,
}

impl Pause {
    pub(super) fn extend(&mut self, hold: Hold, spares_free: bool, memory: Micros, now: Micros) {
        if !spares_free {
            self.for_free.extend(hold.clone(), memory, now);
        }
        self.for_paid.extend(hold, memory, now);
    }

    pub(super) fn gate(&self, is_free: bool, now: Micros) -> Clearance {
        if is_free { &self.for_free } else { &self.for_paid }.gate(now)
    }
}

impl Wait {
    fn extend(&mut self, hold: Hold, memory: Micros, now: Micros) {
        if self.gate(now).err().is_none_or(|current| current.until < hold.until) {
            *self = Self { hold, forgotten: now + memory };
        }
    }

    fn gate(&self, now: Micros) -> Clearance {
        if now < self.hold.until.min(self.forgotten) { Err(self.hold.clone()) } else { Ok(()) }
    }
}
