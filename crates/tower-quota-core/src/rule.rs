use std::fmt;
use std::sync::Arc;

use crate::calendar::{TimeZone, Window};
use crate::charge::{Charge, Outcome};
use crate::limit::{Limit, MAX_COUNT, Period};
use crate::tally::Seen;
use crate::time::Micros;

/// How many keys of a policy are kept in memory unless the rule says otherwise.
pub const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// How spending is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Admits a burst at once and refills at the steady rate. Under `100/min`, one minute can see 199 requests:
    /// the burst, and the refill.
    #[default]
    TokenBucket,
    /// Queues requests and lets them out in order, at the steady rate. It holds its burst, which is one request by
    /// default, and `max_wait` times the rate, rounded down.
    ///
    /// A queued request is already charged under every policy, and holds its slots. Under two leaky buckets, it
    /// waits for the later of its two places. If its caller hangs up, it is refunded, but only the last place in a
    /// queue goes to another request. A place that stays empty has delayed others, so the caller still pays for it
    /// under its own limits, except those with `count_statuses`.
    LeakyBucket,
    /// Counts in windows aligned to UTC, or to a time zone. Twice the count can pass around a window's edge.
    FixedWindow,
    /// Counts the current window and a fading share of the one before, so there is no double burst at an edge.
    /// One period can still see nearly twice the count, if the earlier window's requests all came at its end.
    SlidingWindow,
    /// Remembers every admission of the last period, so no period ever sees more than the count.
    SlidingLog,
    /// Counts requests in flight, each until its response's body ends or is dropped. One that waits for a slot holds
    /// nothing and is charged nothing until it gets one.
    Concurrency,
    /// Finds by itself how many requests in flight a service can take. It is kept in the process,
    /// and no store is asked.
    ///
    /// It sheds the lowest priority first, and within a priority the caller who has had the most. A request counts
    /// until its response begins, so leave long polls out. Callers' timeouts have to be about one and a half times
    /// the handler's time, or longer. Routes that can be overloaded at once by different things need a policy each.
    Adaptive,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 7] = [
        Self::TokenBucket,
        Self::LeakyBucket,
        Self::FixedWindow,
        Self::SlidingWindow,
        Self::SlidingLog,
        Self::Concurrency,
        Self::Adaptive,
    ];

    /// Its keyword in a policy file.
    pub fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::LeakyBucket => "leaky-bucket",
            Self::FixedWindow => "fixed-window",
            Self::SlidingWindow => "sliding-window",
            Self::SlidingLog => "sliding-log",
            Self::Concurrency => "concurrency",
            Self::Adaptive => "adaptive",
        }
    }

    /// Whether it limits requests in flight, and not a rate.
    #[inline]
    pub fn counts_in_flight(self) -> bool {
        matches!(self, Self::Concurrency | Self::Adaptive)
    }

    /// The algorithm that counts `limit`: this one, unless the limit's period implies another.
    #[inline]
    pub fn for_limit(self, limit: &Limit) -> Self {
        match limit.period() {
            Period::AtOnce if self == Self::Adaptive => self,
            Period::AtOnce => Self::Concurrency,
            Period::Month | Period::Quarter | Period::Year | Period::Lifetime => Self::FixedWindow,
            Period::Seconds(_) if self.counts_in_flight() => Self::TokenBucket,
            Period::Seconds(_) => self,
        }
    }

    /// The most that an idle key can spend at once. `max_wait` sizes a leaky bucket, which has no burst here;
    /// [`Rule::capacity`] knows of one.
    #[inline]
    pub fn capacity(self, limit: &Limit, max_wait: Micros) -> u64 {
        self.for_limit(limit).own_capacity(limit, 1, max_wait)
    }

    /// The same, for a limit that this algorithm counts. A leaky bucket lets `at_once` through with no delay.
    #[inline(always)]
    pub(crate) fn own_capacity(self, limit: &Limit, at_once: u64, max_wait: Micros) -> u64 {
        match self {
            Self::TokenBucket => limit.burst(),
            Self::LeakyBucket => {
                let period = u128::from(limit.period().length().0);
                let queued = u128::from(max_wait.0) * u128::from(limit.count()) / period;
                (u128::from(at_once) + queued).min(MAX_COUNT.into()) as u64
            }
            Self::FixedWindow
            | Self::SlidingWindow
            | Self::SlidingLog
            | Self::Concurrency
            | Self::Adaptive => limit.count(),
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What decides while a remote store cannot be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// This process carries on from what it last saw, and tells the store afterwards.
    #[default]
    Local,
    /// Admit.
    Open,
    /// Refuse.
    Closed,
}

/// What a store knows of a policy. The limit is not here: it comes with each charge.
///
/// Rules with the same name, algorithm and key share their state, which is how spending
/// survives a reload.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rule {
    /// The policy's name. Letter case makes no difference.
    pub name: String,
    /// How spending is counted.
    pub algorithm: Algorithm,
    /// The names of the key's parts.
    pub key: String,
    /// The longest time in the queue of a leaky bucket or for a concurrency slot.
    pub max_wait: Micros,
    /// A leaky bucket lets each limit's burst through with no delay, and not only the first request.
    pub passes_burst: bool,
    /// The most requests that wait for one key's slots.
    pub max_queue: u64,
    /// Charges in flight are expected to be refunded, so a refusal that only they cause is short.
    pub expects_refunds: bool,
    /// A standing has to say how much of the spending is [pending](crate::Standing::pending).
    pub reports_pending: bool,
    /// How long a key stays refused once its settled spending has caused a refusal.
    pub block_for: Micros,
    /// How long its second block lasts, its third, and so on. The last repeats. With none, blocks do not grow.
    pub later_blocks: Vec<Micros>,
    /// Where blocks grow, a key's offences are forgotten this long after its last block has ended.
    pub forget_after: Micros,
    /// Counted as if enforced, but its refusal stops nothing and it delays nobody.
    pub shadow: bool,
    /// The most keys kept in memory, apart from those of a lifetime.
    pub max_keys: usize,
    /// Kept in this process although the store is remote.
    pub local: bool,
    /// What decides while a remote store cannot be reached.
    pub on_failure: OnFailure,
    /// Aligns fixed windows of whole days and of calendar months; UTC if there is none.
    pub timezone: Option<TimeZone>,
    /// A fixed window's total stays readable during the next.
    pub keeps_previous: bool,
    /// A process may take a share of a busy key's quota ahead. It does so as one refundable charge,
    /// which a standing does not count as used.
    pub leases: bool,
    /// The limiter has made it for its own use, so no metric shows it.
    pub internal: bool,
    pub(crate) observer: Observer,
}

type Observe = dyn Fn(&Charge, &Seen) + Send + Sync;

/// Receives what a remote store [reports](Rule::report).
#[derive(Clone, Default)]
pub(crate) struct Observer(pub(crate) Option<Arc<Observe>>);

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Observer" } else { "NoObserver" })
    }
}

impl Rule {
    /// An enforced rule with no queue and no block.
    pub fn new(name: impl Into<String>, algorithm: Algorithm) -> Self {
        Self {
            name: name.into(),
            algorithm,
            key: String::new(),
            max_wait: Micros::ZERO,
            passes_burst: false,
            max_queue: 1000,
            expects_refunds: false,
            reports_pending: false,
            block_for: Micros::ZERO,
            later_blocks: Vec::new(),
            forget_after: Micros::DAY,
            shadow: false,
            max_keys: DEFAULT_MAX_KEYS,
            local: false,
            on_failure: OnFailure::default(),
            timezone: None,
            keeps_previous: false,
            leases: false,
            internal: false,
            observer: Observer::default(),
        }
    }

    /// Tells this process where a key stands, so that it can carry on from there in an outage.
    ///
    /// A remote store calls this after each operation, in the order in which they ran.
    /// [`Step::seen`](crate::Step::seen) gives what to report.
    pub fn report(&self, charge: &Charge, seen: &Seen) {
        if let Some(observe) = &self.observer.0 {
            observe(charge, seen);
        }
    }

    /// Text that is equal for exactly the rules that share all their state.
    pub fn identity(&self) -> String {
        self.identity_under(self.algorithm)
    }

    /// The identity that it would have with another algorithm.
    pub fn identity_under(&self, algorithm: Algorithm) -> String {
        format!("{}:{algorithm}:{}", self.name.to_ascii_lowercase(), self.key)
    }

    /// The identity under which to keep the state of `period`. For one that [is always a fixed
    /// window](Period::is_always_fixed), it outlasts a change of algorithm.
    pub fn identity_for(&self, period: Period) -> String {
        match period {
            Period::Seconds(_) | Period::AtOnce => self.identity(),
            Period::Lifetime => format!("{}:lifetime:{}", self.name.to_ascii_lowercase(), self.key),
            _ => self.identity_under(Algorithm::FixedWindow),
        }
    }

    /// The most that an idle key with `limit` can spend at once.
    #[inline]
    pub fn capacity(&self, limit: &Limit) -> u64 {
        self.algorithm.for_limit(limit).own_capacity(limit, self.at_once(limit), self.max_wait)
    }

    /// Whether it [expects refunds](Self::expects_refunds) under the limit of `charge`. A lifetime does wherever
    /// charges are refundable, since its refusal would otherwise tell the client to stop for good.
    #[inline]
    pub fn expects_refunds_for(&self, charge: &Charge) -> bool {
        self.expects_refunds || charge.refundable && charge.limit.period() == Period::Lifetime
    }

    /// How many units a leaky bucket lets through with no delay.
    #[inline(always)]
    pub fn at_once(&self, limit: &Limit) -> u64 {
        if self.passes_burst { limit.burst() } else { 1 }
    }

    /// Whether it counts offences.
    #[inline]
    pub fn grows_blocks(&self) -> bool {
        !self.later_blocks.is_empty()
    }

    /// How long a key that has `earlier` offences is blocked for its next.
    pub fn block_after(&self, earlier: u16) -> Micros {
        *self.later_blocks.iter().take(earlier.into()).next_back().unwrap_or(&self.block_for)
    }

    /// The period that a window of the charge has if it opens at the time `utc`.
    #[inline]
    pub fn window(&self, charge: &Charge, utc: Micros) -> Window {
        let zone = self.timezone.as_ref().unwrap_or_else(|| TimeZone::utc());
        zone.window(charge.limit.period(), charge.billing_date(), utc)
    }

    /// For how long the state of `limit` is kept after it has expired, because the next window needs it.
    #[inline]
    pub fn linger(&self, limit: &Limit) -> Micros {
        self.linger_under(self.algorithm.for_limit(limit), limit.period())
    }

    #[inline(always)]
    pub(crate) fn linger_under(&self, algorithm: Algorithm, period: Period) -> Micros {
        match algorithm {
            Algorithm::FixedWindow if self.keeps_previous && period != Period::Lifetime => {
                period.longest()
            }
            Algorithm::FixedWindow if period.is_dated() => period.sliver(),
            _ => Micros::ZERO,
        }
    }
}

/// The charges that stop a request, with their outcomes. A shadow policy's never do.
#[inline]
pub fn refusing<'a>(
    rules: &'a [Rule],
    charges: &'a [Charge],
    outcomes: &'a [Outcome],
) -> impl Iterator<Item = (&'a Charge, &'a Outcome)> + Clone {
    let decided = charges.iter().zip(outcomes);
    decided.filter(|(charge, outcome)| outcome.verdict.is_refusal() && !rules[charge.policy].shadow)
}

/// How long after its arrival a request may still wait for slots. `None` unless it is refused,
/// and only by concurrency policies that have a queue.
#[inline]
pub fn queue_time(rules: &[Rule], charges: &[Charge], outcomes: &[Outcome]) -> Option<Micros> {
    let waits = refusing(rules, charges, outcomes).map(|(charge, _)| {
        if charge.is_slot() { rules[charge.policy].max_wait } else { Micros::ZERO }
    });
    waits.min().filter(|&wait| wait > Micros::ZERO)
}
