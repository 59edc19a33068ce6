//! When to stop, and how long to back off.

use tower_quota_core::Micros;

const FIRST_BACKOFF: Micros = Micros(500_000);
const LONGEST_BACKOFF: Micros = Micros::from_seconds(30);
const LONGEST_JITTER: Micros = Micros::from_seconds(5);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) attempts: u32,
    pub(crate) elapsed: Micros,
    pub(crate) wait: Micros,
    pub(crate) retries: u32,
}

impl Bounds {
    /// The wait after the `refusals`-th refusal in a row that named none. `random` is in 0..1.
    pub(crate) fn backoff(&self, refusals: u32, random: f64) -> Micros {
        let ceiling =
            Micros(FIRST_BACKOFF.0 << refusals.min(16)).min(LONGEST_BACKOFF).min(self.wait);
        Micros((ceiling.0 as f64 * (1.0 + random) / 2.0) as u64)
    }

    /// A wait that the server named, with a little added so that its callers do not return as one.
    pub(crate) fn jittered(&self, wait: Micros, random: f64) -> Micros {
        let most = Micros(wait.0 / 10 + 100_000).min(LONGEST_JITTER).min(self.wait - wait);
        wait + Micros((most.0 as f64 * random) as u64)
    }

    /// How long what a server has said is believed, so that no one response stops a client for good.
    pub(crate) fn memory(&self) -> Micros {
        Micros::from_seconds(3600).max(self.wait + Micros::SECOND)
    }
}

/// Keeps retries a small share of all traffic. It regains one a second, and one for every five
/// requests that are not refused.
#[derive(Debug, Default)]
pub(crate) struct RetryBudget {
    /// Each retry is a second of debt, which is paid off by this time.
    repaid_at: Micros,
}

impl RetryBudget {
    pub(crate) fn deposit(&mut self) {
        self.repaid_at = self.repaid_at - Micros(Micros::SECOND.0 / 5);
    }

    pub(crate) fn withdraw(&mut self, reserve: u32, now: Micros) -> bool {
        let repaid_at = self.repaid_at.max(now) + Micros::SECOND;
        let allowed = repaid_at - now <= Micros::from_seconds(reserve.into());
        if allowed {
            self.repaid_at = repaid_at;
        }
        allowed
    }
}
