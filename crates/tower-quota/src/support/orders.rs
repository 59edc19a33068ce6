//! Giving and lifting grants, overrides and bans.

use std::time::Duration;

use tower_quota_core::{Algorithm, MAX_COUNT, Micros, Period};

use super::Snapshot;
use super::known_caller::KnownCaller;
use crate::config::{Allowance, Mode};
use crate::limiter::{Limiter, LimiterError};
use crate::matching::{Caller, Fault};
use crate::orders::{Order, OrderKind, Subject, granted, system_time};
use crate::usage::window_end;

/// In characters.
const MAX_NOTE: usize = 500;

/// Each of these is in force on every instance within a second. It is kept in Redis or the store
/// file, and nothing evicts it. There can be 50,000 orders at once. A caller's orders belong to the policy's name
/// and `key`, so they stop applying if either changes.
impl Limiter {
    /// Keeps `note`, of up to 500 characters, with an order: `limiter.noted("ticket 41").ban(..)`.
    pub fn noted<'a>(&'a self, note: &'a str) -> Noted<'a> {
        Noted { limiter: self, note }
    }

    /// Gives a caller `amount` extra units until its fixed or sliding window ends or, under another algorithm,
    /// for the length of one period. Under a lifetime they last until they are revoked. Grants add up.
    ///
    /// - Under a token bucket a grant raises the burst, so the headers show it in `r` but not in `q`.
    /// - When it ends, a bucket or a sliding window forgets what was spent beyond the ordinary limit. A sliding log
    ///   counts every request for one period, granted or not.
    /// - If the caller has a billing day but has made no request in its current month, give
    ///   [`Caller::billing_day`]. A policy with `label` or `meter` remembers it from earlier months. With no day to go
    ///   by, the grant ends on the 1st.
    /// - If the caller moves to a plan with a shorter fixed window, the grant applies only in the window in which it
    ///   was given.
    /// - Neither a grant nor a higher limit lifts a block from `block_for`. [`unblock`](Self::unblock) does.
    pub async fn grant(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        amount: u64,
    ) -> Result<(), LimiterError> {
        self.noted("").grant(policy, caller, amount).await
    }

    /// Takes back a caller's grants. What it has spent of them stays spent.
    pub async fn revoke_grants(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<bool, LimiterError> {
        self.lift(policy, caller.into(), OrderKind::Grant(0)).await
    }

    /// Gives a caller `allowance` in place of any other, for `span` or until it is lifted. The caller
    /// keeps its spending, so a limit needs a period that the policy uses. It can also be unlimited or blocked.
    pub async fn set_override(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        allowance: impl Into<Allowance>,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        self.noted("").set_override(policy, caller, allowance, span).await
    }

    /// Ends a caller's override. Returns whether it had one.
    pub async fn lift_override(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<bool, LimiterError> {
        self.lift(policy, caller.into(), OrderKind::Override(Allowance::Unlimited)).await
    }

    /// Refuses a caller's requests under this policy with 403, for `span` or until [`unban`](Self::unban).
    /// The reason is `banned`. It fails for a policy in shadow mode, which refuses nobody.
    pub async fn ban(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        self.noted("").ban(policy, caller, span).await
    }

    /// Ends a caller's ban. Returns whether it had one.
    pub async fn unban(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<bool, LimiterError> {
        self.lift(policy, caller.into(), OrderKind::Ban).await
    }

    /// The orders in force: switches and bans everywhere, and then by policy. Each group is from the oldest.
    pub async fn orders(&self) -> Result<Vec<Order>, LimiterError> {
        Ok(self.compiled().orders.list().await?)
    }

    /// Deletes the caller's orders that are of the same kind as `like`.
    async fn lift(
        &self,
        policy: &str,
        caller: Caller,
        like: OrderKind,
    ) -> Result<bool, LimiterError> {
        let snapshot = Snapshot::of(self);
        let KnownCaller { charge, .. } = snapshot.as_given(policy, &caller)?;
        Ok(snapshot.orders.lift(snapshot.orders.subject(&charge), like).await?)
    }
}

/// Gives orders that keep a note, from [`Limiter::noted`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Noted<'a> {
    pub(super) limiter: &'a Limiter,
    note: &'a str,
}

impl Noted<'_> {
    /// As [`Limiter::grant`].
    pub async fn grant(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        amount: u64,
    ) -> Result<(), LimiterError> {
        let snapshot = Snapshot::of(self.limiter);
        let found = snapshot.look_up(policy, &caller.into()).await?;
        let policy = &snapshot.policies[found.charge.policy];
        let rule = &policy.rule;
        require((1..=MAX_COUNT).contains(&amount), "a grant is from 1 to 1,000,000,000,000 units")?;
        require(
            !policy.is_concurrency(),
            "a limit on requests in flight has no period to add units to; use an override",
        )?;
        require(
            found.is_plan_known || snapshot.one_limit_per_period(policy, None).len() == 1,
            "the policy's plans have different periods, so a grant needs the caller's plan",
        )?;
        let effect = snapshot.orders.effect(found.charge, found.allowance);
        let Some(limit) = effect.allowance.limit().filter(|limit| !limit.is_unlimited()) else {
            let why = "this caller is unlimited or blocked, so it has no limit to add to; use an override";
            return Err(LimiterError::Order(why.to_owned()));
        };
        let mut charge = found.charge;
        charge.limit = limit;

        let now = snapshot.utc();
        let (by_calendar, period) = (rule.window(&charge, now).end, limit.period().length());
        let mut order =
            snapshot.order(&KnownCaller { charge, ..found }, OrderKind::Grant(amount), None);
        // After the grant's end, its record lingers for as long as a counter could hold what it paid for.
        let (until, lingers) = match rule.algorithm.for_limit(&limit) {
            Algorithm::FixedWindow => {
                let standing = snapshot.counters.peek(&charge).await?.standing.unwrap_or_default();
                let until = window_end(&charge, &standing).unwrap_or(by_calendar);
                order.unopened = (standing.used == 0 && until == by_calendar).then_some(now);
                (until, Micros::ZERO)
            }
            Algorithm::TokenBucket => {
                let most = effect
                    .in_force
                    .iter()
                    .map(granted)
                    .fold(limit.burst() + amount, u64::saturating_add);
                (now + period, limit.time_to_refill(most))
            }
            Algorithm::SlidingWindow => (Micros((now.0 / period.0 + 1) * period.0), period),
            _ => (now + period, Micros::ZERO),
        };
        order.until = (limit.period() != Period::Lifetime).then(|| system_time(until));
        self.give(&snapshot, snapshot.orders.subject(&charge), order, lingers).await
    }

    /// As [`Limiter::set_override`].
    pub async fn set_override(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        allowance: impl Into<Allowance>,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        let (snapshot, allowance) = (Snapshot::of(self.limiter), allowance.into());
        let found = snapshot.look_up(policy, &caller.into()).await?;
        let policy = &snapshot.policies[found.charge.policy];
        require(
            !policy.definition.is_adaptive(),
            "an adaptive policy has no limit for each caller to override",
        )?;
        let only_counts =
            allowance.limit().is_some_and(|limit| limit.is_unlimited() && !policy.accepts(limit));
        let allowance = if only_counts { Allowance::Unlimited } else { allowance };
        if let Some(limit) = allowance.limit() {
            let used = snapshot.one_limit_per_period(policy, Some(found.charge.limit));
            let examples: Vec<_> = used
                .iter()
                .filter_map(|used| used.with_count(limit.count().min(MAX_COUNT)).ok())
                .map(|like| like.to_string())
                .collect();
            require(
                // A blocked caller has spent nothing.
                used.iter().any(|used| used.is_blocked() || used.period() == limit.period()),
                &format!(
                    "the policy does not use the period of {limit}, so the caller's spending would not carry over; write {}",
                    examples.join(" or ")
                ),
            )?;
            if !policy.accepts(limit) {
                return Err(LimiterError::Caller(Fault::of_limit(policy, allowance)));
            }
        }
        let order = snapshot.order(&found, OrderKind::Override(allowance), snapshot.after(span)?);
        self.give(&snapshot, snapshot.orders.subject(&found.charge), order, Micros::ZERO).await
    }

    /// As [`Limiter::ban`].
    pub async fn ban(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        span: Option<Duration>,
    ) -> Result<(), LimiterError> {
        let snapshot = Snapshot::of(self.limiter);
        let found = snapshot.as_given(policy, &caller.into())?;
        let index = found.charge.policy;
        require(
            snapshot.source.settings().policies[index].mode != Mode::Shadow
                || self.limiter.mode(policy).await? == Mode::Enforce,
            "a shadow policy refuses nobody; ban the caller under another, or everywhere",
        )?;
        let order = snapshot.order(&found, OrderKind::Ban, snapshot.after(span)?);
        self.give(&snapshot, snapshot.orders.subject(&found.charge), order, Micros::ZERO).await
    }

    pub(super) async fn give(
        &self,
        snapshot: &Snapshot,
        subject: Subject,
        order: Order,
        lingers: Micros,
    ) -> Result<(), LimiterError> {
        require(self.note.chars().count() <= MAX_NOTE, "a note has at most 500 characters")?;
        let note = Some(self.note.trim().to_owned()).filter(|note| !note.is_empty());
        Ok(snapshot.orders.give(subject, &Order { note, ..order }, lingers).await?)
    }
}

impl Snapshot {
    fn order(&self, found: &KnownCaller, kind: OrderKind, until: Option<Micros>) -> Order {
        let is_grant = matches!(kind, OrderKind::Grant(_));
        let policy = self.policies[found.charge.policy].name();
        Order {
            period: is_grant.then(|| found.charge.limit.period()),
            ..Order::new(policy, found.label.clone(), kind, self.utc(), until)
        }
    }

    pub(super) fn after(&self, span: Option<Duration>) -> Result<Option<Micros>, LimiterError> {
        require(span != Some(Duration::ZERO), "the duration has to be more than zero")?;
        Ok(span.map(|span| self.utc() + span.into()))
    }
}

fn require(holds: bool, message: &str) -> Result<(), LimiterError> {
    if holds { Ok(()) } else { Err(LimiterError::Order(message.to_owned())) }
}
