//! Finding the caller whom support asks about.

use std::collections::HashSet;

use tower_quota_core::{Charge, Limit, StoreError};

use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::caller::Caller;
use super::error::LimiterError;
use super::label::Label;
use super::roster::Listed;
use crate::policy::Allowance;

/// A caller, with what the app gave and the store remembers put together.
#[derive(Clone)]
pub(super) struct KnownCaller {
    pub(super) label: Label,
    pub(super) charge: Charge,
    pub(super) allowance: Allowance,
    pub(super) is_plan_known: bool,
}

impl KnownCaller {
    /// The caller whom `records` are about. There is at least one.
    pub(super) fn from_list(policy: &ActivePolicy, records: &[Listed]) -> Self {
        let cost = policy.definition.effective_cost();
        let mut found = Self {
            label: records[0].label.clone(),
            charge: Charge::new(policy.index, records[0].key, policy.limit, cost),
            allowance: policy.limit.into(),
            is_plan_known: true,
        };
        found.recall(policy, records, &Caller::default());
        found
    }

    /// Takes from the list what `given` leaves out.
    fn recall(&mut self, policy: &ActivePolicy, records: &[Listed], given: &Caller) {
        let Some(listed) = records.first() else { return };
        if !given.has_allowance() {
            let fits = |allowance: &Allowance| {
                allowance.limit().is_none_or(|limit| policy.own_limit(limit).is_ok())
            };
            (self.allowance, self.is_plan_known) =
                (listed.allowance.filter(fits).unwrap_or(self.allowance), true);
            self.charge.limit = policy.charged_limit(self.allowance).unwrap_or(policy.limit);
        }
        if self.charge.billing_day == 0 {
            self.charge.billing_day = listed.billing_day;
        }
    }
}

impl ActivePolicies {
    pub(super) async fn load_orders(&self) -> Result<(), StoreError> {
        if self.orders.is_unknown() { self.lasting.records.load_orders().await } else { Ok(()) }
    }

    pub(super) async fn look_up(
        &self,
        policy: &str,
        caller: &Caller,
    ) -> Result<KnownCaller, LimiterError> {
        let policy = self.find(policy)?;
        let account = self.account(caller, policy).map_err(LimiterError::Caller)?;
        let is_plan_known = caller.has_allowance()
            || policy.definition.plans.is_empty()
            || policy.overridden(&account.key).is_some();
        let mut found = KnownCaller {
            label: self.label(policy, &account.key),
            charge: account.charge,
            allowance: account.allowance,
            is_plan_known,
        };
        self.load_orders().await?;
        if policy.definition.lists_callers() {
            found.recall(policy, &self.listed(policy, Some(found.charge.key)).await?, caller);
        }
        Ok(found)
    }

    /// Each period has spending of its own.
    pub(super) fn one_limit_per_period(
        &self,
        policy: &ActivePolicy,
        first: Option<Limit>,
    ) -> Vec<Limit> {
        let (limits, mut periods) =
            (self.source.settings().policies[policy.index].limits(), HashSet::new());
        first.into_iter().chain(limits).filter(|limit| periods.insert(limit.period())).collect()
    }
}
