//! What a request asks of a store, and what the store answers.

use crate::calendar::BillingDate;
use crate::key::KeyHash;
use crate::limit::{Limit, Period};
use crate::priority::Priority;
use crate::time::Micros;

/// What one request asks of one policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Charge {
    /// The index of the policy among the rules given to [`Store::open`](crate::Store::open).
    pub policy: usize,
    /// Whose quota is spent.
    pub key: KeyHash,
    /// This caller's limit. Each period has spending of its own.
    pub limit: Limit,
    /// How much is spent. A concurrency policy takes one slot whatever this is.
    pub cost: u64,
    /// The charge may yet be refunded. Until it is [ended](crate::Counters::end), it counts
    /// toward no block and its key is not evicted.
    pub refundable: bool,
    /// Set if requests with different limits of the same period share this key. A bucket then
    /// remembers what the slower limit has not refilled yet. The key keeps this flag.
    pub limits_vary: bool,
    /// Its place among those who wait for a slot. Only a store in this process goes by it.
    pub priority: Priority,
    /// The day of the month on which this caller's months begin, or 0 for the calendar's own.
    pub billing_day: u8,
    /// The month in which its years and their first quarters begin, or 0 for the calendar's own.
    pub billing_month: u8,
    /// The last of the caller's grants to have ended.
    pub ended_grant: GrantEnd,
    /// The next of them to end. `limit` includes it.
    pub open_grant: GrantEnd,
}

/// The moment from which a token bucket or a sliding window forgets what a grant let it spend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GrantEnd {
    /// In UTC. Zero if there is no such grant.
    pub at: Micros,
    /// The caller's capacity just after.
    pub capacity: u64,
}

impl Charge {
    /// A charge that is not refundable.
    #[inline]
    pub fn new(policy: usize, key: KeyHash, limit: Limit, cost: u64) -> Self {
        Self {
            policy,
            key,
            limit,
            cost,
            refundable: false,
            limits_vary: false,
            priority: Priority::Normal,
            billing_day: 0,
            billing_month: 0,
            ended_grant: GrantEnd::default(),
            open_grant: GrantEnd::default(),
        }
    }

    /// The same charge for another key.
    #[inline(always)]
    #[must_use]
    pub fn with_key(&self, key: KeyHash) -> Self {
        Self { key, ..*self }
    }

    /// Its billing day and month together.
    #[inline]
    pub fn billing_date(&self) -> BillingDate {
        BillingDate { day: self.billing_day, month: self.billing_month }
    }

    /// Sets both.
    #[inline]
    pub fn set_billing_date(&mut self, date: BillingDate) {
        (self.billing_day, self.billing_month) = (date.day, date.month);
    }

    /// Whether this is for a concurrency slot.
    #[inline]
    pub fn is_slot(&self) -> bool {
        self.limit.period() == Period::AtOnce
    }

    #[inline]
    pub(crate) fn has_grants(&self) -> bool {
        self.ended_grant.at.0 | self.open_grant.at.0 != 0
    }

    /// Whether it has to be [ended](crate::Counters::end) even if its price stays as it is.
    #[inline]
    pub fn must_end(&self) -> bool {
        self.refundable || self.is_slot()
    }
}

/// A store's answer to one charge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// What this policy says, whatever the request's other policies say.
    pub verdict: Verdict,
    /// What is left afterwards. `None` if nothing was checked, because the store is down.
    pub standing: Option<Standing>,
    /// Present if the charge was committed.
    pub receipt: Option<Receipt>,
    /// This refusal has started a block, which lasts for its wait.
    pub starts_block: bool,
    /// Only charges in flight have caused this refusal, and the rule [expects](crate::Rule::expects_refunds)
    /// them to be refunded.
    pub awaits_refunds: bool,
    /// How many blocks are remembered of the key, under a rule whose [blocks grow](crate::Rule::later_blocks).
    pub offences: u16,
}

impl Outcome {
    /// The default, as a constant.
    pub(crate) const BLANK: Self = Self {
        verdict: Verdict::Admitted { delay: Micros::ZERO },
        standing: None,
        receipt: None,
        starts_block: false,
        awaits_refunds: false,
        offences: 0,
    };
}

/// An outcome with no standing and no receipt.
impl From<Verdict> for Outcome {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, ..Self::default() }
    }
}

/// What is left of a key's quota, and when it resets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standing {
    /// Whole units that can be spent now.
    pub remaining: u64,
    /// Whole units that count now. They can be more than the limit, and leave out what is leased.
    pub used: u64,
    /// The sum of the key's refundable charges in flight. It is given only for such a charge, under a
    /// rule that [asks](crate::Rule::reports_pending).
    pub pending: u64,
    /// The total of the window before, under a sliding window or a rule that [keeps it](crate::Rule::keeps_previous).
    pub previous: u64,
    /// If `remaining` covers the cost, the span over which to spread it; otherwise the time until
    /// the cost fits. Zero for concurrency, and [endless](Micros::is_endless) for a lifetime.
    pub reset: Micros,
    /// The length of the period in seconds, which varies for a month. Zero for concurrency and for a lifetime.
    pub window: u32,
    /// When a fixed window ends, in UTC. Zero under other algorithms.
    pub ends: Micros,
}

/// What one policy says to one charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The cost fits.
    Admitted {
        /// How long the request must wait in a leaky bucket's queue.
        delay: Micros,
    },
    /// The cost does not fit yet.
    Refused {
        /// The exact time until it does; one second where that depends on requests in flight. It is
        /// [endless](Micros::is_endless) if the quota never renews.
        wait: Micros,
    },
    /// The cost is above the capacity, so it will never fit.
    TooLarge,
}

impl Verdict {
    /// Whether an enforced policy would stop the request.
    #[inline]
    pub fn is_refusal(self) -> bool {
        !matches!(self, Self::Admitted { .. })
    }
}

/// Admitted with no delay.
impl Default for Verdict {
    fn default() -> Self {
        Self::Admitted { delay: Micros::ZERO }
    }
}

/// A store's own note of a committed charge, by which it finds the charge again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// When it was charged, on the store's clock.
    pub at: Micros,
    /// The window or the place in a queue that it went to.
    pub mark: u64,
    /// Changes when the key is reset, after which a refund has nothing to give back.
    pub generation: u64,
    /// Identifies the charge, in a store that tracks each one in flight.
    pub id: u64,
    pub(crate) tier: Tier,
    /// For a remote store's receipt, when it came, in this process's milliseconds. It wraps.
    pub(crate) received: u32,
}

/// Where [`Tiered`](crate::Tiered) has a charge decided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tier {
    #[default]
    Remote,
    /// The policy is `local`.
    Local,
    /// This process has paid for it ahead.
    Lease,
    /// The remote store has failed, and this process decides in its place.
    Mirror,
    /// The remote store has failed, and the policy admits.
    Open,
    /// The remote store has failed, and the policy refuses.
    Closed,
}

impl Receipt {
    /// A receipt with these three fields.
    #[inline]
    pub fn new(at: Micros, mark: u64, generation: u64) -> Self {
        Self { at, mark, generation, ..Self::default() }
    }

    /// The same receipt with an [`id`](Self::id).
    #[must_use]
    pub fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}
