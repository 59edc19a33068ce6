//! What is reported of one caller under one policy.

use std::ops::{Range, RangeInclusive};
use std::time::SystemTime;

use tower_quota_core::{Day, Micros, Period};

use super::known_caller::LimitSource;
use crate::config::{Allowance, Mode};
use crate::extension::Standing;
use crate::matching::Label;
use crate::orders::{Order, system_time};
use crate::usage::{Account, Book, Note, Profile, REFUSED, Sighting, USED};

/// All that is known of one caller under one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The policy's name.
    pub policy: String,
    /// The policy's mode, as it may have been switched.
    pub mode: Mode,
    /// Who it is.
    pub caller: Label,
    /// What its plan or an override gives it, before grants. `None` if that depends on a plan which
    /// was neither given nor recorded; `standing` then assumes the policy's own limit.
    pub allowance: Option<Allowance>,
    /// Where `allowance` comes from.
    pub limit_source: LimitSource,
    /// Whether a request would be refused now. Spending does not make it so while `allowance` is unknown.
    pub is_refused: bool,
    /// `None` if it is unlimited and not metered. If it is banned or blocked, nothing remains.
    pub standing: Option<Standing>,
    /// Under `meter`, the period of `standing.used`, if that is of whole days or a fixed window.
    pub period: Option<Range<SystemTime>>,
    /// The same for `standing.previous`.
    pub previous_period: Option<Range<SystemTime>>,
    /// The ledger's days that `standing.used` is the sum of, if it is from the ledger.
    pub days: Option<RangeInclusive<Day>>,
    /// The same for `standing.previous`.
    pub previous_days: Option<RangeInclusive<Day>>,
    /// How often the policy has refused it in this period, or today if the period is shorter or a lifetime. `None`
    /// unless the policy has `label` or `meter`.
    pub refusals: Option<u64>,
    /// Its grants, override and bans. [`Limiter::usage`](crate::Limiter::usage) adds the policy's switch.
    pub orders: Vec<Order>,
    /// Whether the store has anything on it. If not, it has never been seen, or not since its quota refilled.
    pub is_seen: bool,
}

impl Usage {
    /// Of a caller who has these bans everywhere, and a key under no policy.
    pub(super) fn banned(orders: Vec<Order>) -> Option<Self> {
        Some(Self {
            policy: Order::EVERYWHERE.to_owned(),
            mode: Mode::Enforce,
            caller: orders.first()?.caller.clone(),
            allowance: Some(Allowance::Unlimited),
            limit_source: LimitSource::Policy,
            is_refused: true,
            standing: None,
            period: None,
            previous_period: None,
            days: None,
            previous_days: None,
            refusals: None,
            orders,
            is_seen: true,
        })
    }

    pub(super) fn add_bans(&mut self, bans: Vec<Order>) {
        if !bans.is_empty() {
            self.forbid();
        }
        self.orders.extend(bans);
    }

    pub(super) fn forbid(&mut self) {
        self.is_refused = true;
        if let Some(standing) = &mut self.standing {
            (standing.remaining, standing.retry_after) = (0, None);
        }
    }

    /// Fills in what the ledger has for a period of whole days, and returns the first day that this covers.
    pub(super) fn read_periods(
        &mut self,
        book: &Book,
        account: &Account,
        sighting: &Sighting,
    ) -> Day {
        let zone = &book.zone;
        let now = || Note::new(zone, sighting, &Profile::default());
        let note = match &account.note {
            Some(note) if sighting.now < note.end.time => note.clone(),
            Some(note) => note.followed_by(&now()),
            None => now(),
        };
        let [before, start, end] = [note.before(zone), note.start, note.end];
        let days = [before.day..start.day, start.day..end.day];
        self.refusals = Some(account.sum(REFUSED, &days[1]));
        if !book.is_metered {
            return start.day;
        }
        self.set_periods([before.time, start.time, end.time]);
        if let Some(standing) = &mut self.standing {
            [standing.previous, standing.used] =
                days.each_ref().map(|days| account.sum(USED, days));
        }
        [self.previous_days, self.days] =
            days.map(|days| Some(days.start..=Day(days.end.0.saturating_sub(1))));
        before.day
    }

    /// The same for a shorter period or a lifetime, of which the ledger has only the refusals.
    pub(super) fn read_refusals(
        &mut self,
        book: &Book,
        account: &Account,
        sighting: &Sighting,
    ) -> Day {
        let (length, now) = (sighting.period.length(), sighting.now);
        if let Some(end) = sighting.ends
            && book.is_metered
            && sighting.period != Period::Lifetime
        {
            self.set_periods([end - length - length, end - length, end]);
        }
        let first = book.zone.day(if length > Micros::DAY { now - length } else { now });
        self.refusals = Some(account.sum(REFUSED, &(first..Day(u32::MAX))));
        first
    }

    fn set_periods(&mut self, times: [Micros; 3]) {
        let [before, start, end] = times.map(system_time);
        (self.previous_period, self.period) = (Some(before..start), Some(start..end));
    }
}
