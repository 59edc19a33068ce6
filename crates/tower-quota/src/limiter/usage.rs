//! Reading what callers have used.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use tower_quota_core::{Adjust, Answer, Charge, Limit, Outcome, Reply};

use super::Limiter;
use super::active::ActivePolicies;
use super::caller::Caller;
use super::error::LimiterError;
use super::known_caller::KnownCaller;
use super::label::Label;
use super::orders::{Order, OrderEffect, OrderKind, system_time};
use crate::extension::Standing;
use crate::policy::Allowance;

/// How many callers are asked about at once.
const BATCH: usize = 250;

/// All that is known of one caller under one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Who it is.
    pub caller: Label,
    /// What its plan or an override gives it, before grants. `None` if that depends on a plan which
    /// was neither given nor recorded; `standing` then assumes the policy's own limit.
    pub allowance: Option<Allowance>,
    /// `None` if it is unlimited and not metered. If it is banned or blocked, nothing remains.
    pub standing: Option<Standing>,
    /// Under `meter`, the period of `standing.used`.
    pub period: Option<Range<SystemTime>>,
    /// Under `meter`, the period of `standing.previous`.
    pub previous_period: Option<Range<SystemTime>>,
    /// How often the policy has refused it in this period, or today if the period is shorter. `None`
    /// unless the policy has `label` or `meter`.
    pub refusals: Option<u64>,
    /// Its grants, override and ban.
    pub orders: Vec<Order>,
}

impl Limiter {
    /// Where a caller stands, spending nothing. `None` if it is unlimited and not metered.
    pub async fn status(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<Option<Standing>, LimiterError> {
        Ok(self.usage(policy, caller).await?.standing)
    }

    /// A caller's standing, refusals and orders. Under a policy with `label` or `meter`, the plan
    /// and the billing day that `caller` leaves out are those that it last had.
    pub async fn usage(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<Usage, LimiterError> {
        let active = self.active();
        let found = active.look_up(policy, &caller.into()).await?;
        if let Ok(Some(charge)) = active.under_orders(found.charge, found.allowance).charged
            && let Some(ended) = active.ended_grants(&charge)
        {
            active.write_off(&ended).await?;
        }
        Ok(active.usage(found, None).await?)
    }

    /// The usage of every caller of a policy with `label` or `meter`, in no order. A caller who has
    /// also spent under a limit with another period has one more entry for that period.
    pub async fn all_usage(&self, policy: &str) -> Result<Vec<Usage>, LimiterError> {
        let active = self.active();
        let policy = active.find(policy)?;
        if !policy.definition.lists_callers() {
            return Err(LimiterError::NotListed(policy.name().to_owned()));
        }
        active.load_orders().await?;
        let (listed, mut all) = (active.listed(policy, None).await?, Vec::new());
        for callers in
            listed.chunk_by(|one, other| one.key == other.key).collect::<Vec<_>>().chunks(BATCH)
        {
            let mut asked = Vec::new();
            for records in callers {
                let found = KnownCaller::from_list(policy, records);
                let effect = active.under_orders(found.charge, found.allowance);
                let mut periods = HashSet::from([active.reported(&found, &effect).limit.period()]);
                asked.push((
                    records.iter().any(|record| !record.is_past),
                    active.usage(found.clone(), None),
                ));
                for record in
                    records.iter().filter(|record| periods.insert(record.charged.period()))
                {
                    let mut earlier = found.clone();
                    earlier.charge.billing_day = record.billing_day;
                    asked.push((false, active.usage(earlier, Some(record.charged))));
                }
            }
            for (is_recent, usage) in asked {
                let usage = usage.await?;
                let has_spent = usage
                    .standing
                    .as_ref()
                    .is_some_and(|standing| standing.used + standing.previous > 0);
                all.extend((is_recent || has_spent).then_some(usage));
            }
        }
        Ok(all)
    }

    /// Forgets a caller's spending and lifts its block, whichever plan it is on. Its orders stay, and
    /// so does a metered policy's total for the period before.
    pub async fn reset(&self, policy: &str, caller: impl Into<Caller>) -> Result<(), LimiterError> {
        let active = self.active();
        let KnownCaller { charge, .. } = active.look_up(policy, &caller.into()).await?;
        for limit in
            active.one_limit_per_period(&active.policies[charge.policy], Some(charge.limit))
        {
            let mut reset = Charge::new(charge.policy, charge.key, limit, 0);
            reset.billing_day = charge.billing_day;
            active.counters.adjust(&reset, Adjust::Reset).await?;
        }
        Ok(())
    }
}

impl ActivePolicies {
    /// The charge whose standing is reported. A banned caller has the limit that it would have without the ban.
    fn reported(&self, found: &KnownCaller, effect: &OrderEffect) -> Charge {
        effect.charged.ok().flatten().unwrap_or_else(|| {
            let (mut charge, policy) = (found.charge, &self.policies[found.charge.policy]);
            charge.limit = policy.charged_limit(effect.allowance).unwrap_or(charge.limit);
            charge
        })
    }

    /// Asks the store at once. With an `earlier` limit, it reads that one's period in place of the current.
    pub(super) fn usage(
        self: &Arc<Self>,
        found: KnownCaller,
        earlier: Option<Limit>,
    ) -> Reply<Usage> {
        let policy = &self.policies[found.charge.policy];
        let effect = self.under_orders(found.charge, found.allowance);
        let mut charge = self.reported(&found, &effect);
        charge.limit = earlier.unwrap_or(charge.limit);
        let OrderEffect { allowance, charged, in_force } = effect;
        let is_overridden =
            in_force.iter().any(|order| matches!(order.kind, OrderKind::Override(_)));
        let mut usage = Usage {
            caller: found.label,
            allowance: (found.is_plan_known || is_overridden)
                .then(|| earlier.map_or(allowance, Allowance::from)),
            standing: None,
            period: None,
            previous_period: None,
            refusals: None,
            orders: in_force,
        };
        let peek = match &policy.shedder {
            Some(shedder) => Answer::Ready(Ok(shedder.peek())),
            None if charged == Ok(None) => Answer::Ready(Ok(Outcome::default())),
            None => self.counters.peek(&charge),
        };
        let refusals = self
            .refusal_count(&found.charge)
            .filter(|_| earlier.is_none())
            .map(|count| self.counters.peek(&count));
        let (this, asked) = (Arc::clone(self), self.lasting.clock.now().utc);
        Answer::Pending(Box::pin(async move {
            let (rule, outcome) = (&this.rules[charge.policy], peek.await?);
            if rule.keeps_previous {
                let [before, start, end, _] = rule.windows(&charge, asked);
                let stored = outcome.standing.and_then(|standing| standing.dates.bounds());
                let [before, start, end] = stored.unwrap_or([before, start, end]).map(system_time);
                (usage.previous_period, usage.period) = (Some(before..start), Some(start..end));
            }
            let mut standing = Standing::of(this.policies[charge.policy].name(), &charge, &outcome);
            if let Some(standing) = standing.as_mut().filter(|_| charged.is_err()) {
                (standing.remaining, standing.retry_after) = (0, None);
            }
            let refusals = match refusals {
                Some(count) => count.await?.standing.map(|count| count.used),
                None => None,
            };
            Ok(Usage { standing, refusals, ..usage })
        }))
    }
}
