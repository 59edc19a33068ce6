//! One caller's allowance and price under one policy: for a request that varies, for support, and for `explain`.

use tower_quota_core::{BillingDate, Charge, KeyHash, KeyPart, Limit, Priority};

use super::Matcher;
use super::caller::Caller;
use super::facts::RequestFacts;
use super::request::{Head, View};
use super::select::Facts;
use super::selection::{Account, KeyParts};
use super::selector::Selector;
use super::skip::{Fault, Skip};
use crate::config::Allowance;
use crate::policies::ActivePolicy;

/// What one policy would charge a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The value of each part of the key but `global`.
    pub key: Vec<KeyPart<'static>>,
    /// The caller's limit.
    pub limit: Limit,
    /// The request's price. Under `count_bytes` it leaves out the response.
    pub cost: u64,
    /// Its priority, should it have to wait.
    pub priority: Priority,
}

impl Matcher {
    /// The account of a caller whom a handler or support has named.
    pub(crate) fn account_of(
        &self,
        caller: &Caller,
        policy: &ActivePolicy,
    ) -> Result<Account, Fault> {
        let (selector, caller) = (&self.selectors[policy.index], &*self.resolve(caller, policy));
        let account = match caller.known() {
            // The file's overrides are the only values that a hash can be traced to.
            Some((hash, _)) => {
                let is_own =
                    |value: &&KeyPart<'_>| self.counters.hash(std::slice::from_ref(value)) == hash;
                let key = selector.overridden_values().filter(is_own).cloned().collect();
                account(caller, selector, key, hash)
            }
            None => self.account(caller, selector),
        };
        account
            .map_err(|skip| if let Skip::Fault(fault) = skip { fault } else { Fault::WrongCaller })
    }

    /// The request's account under each policy that applies to it and can be applied.
    pub(crate) fn accounts_of(&self, head: &Head<'_>) -> Vec<Account> {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let mut accounts = Vec::new();
        loop {
            let applying = self.selectors.iter().filter(|selector| facts.applies(selector).is_ok());
            accounts.extend(applying.filter_map(|selector| self.account(&facts, selector).ok()));
            if !facts.readings.advance() {
                return accounts;
            }
        }
    }

    pub(crate) fn explain(&self, head: Head<'_>) -> Vec<Result<Explanation, Skip>> {
        let view = View::new(&head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let explain = |selector: &Selector| {
            facts.applies(selector)?;
            let Account { charge, allowance, is_charged, key, .. } =
                self.account(&facts, selector).map_err(|skip| match skip {
                    Skip::Fault(Fault::IdentityAmbiguous(_)) => skip,
                    _ if selector.policy.is_off() => Skip::Off,
                    _ => skip,
                })?;
            let Charge { limit, cost, priority, .. } = charge;
            let cost = match selector.policy.definition.count_bytes {
                Some(counted) if counted.has_request() => facts.upload_bytes.get(),
                Some(_) => 0,
                None => cost,
            };
            match allowance {
                Allowance::Blocked
                    if !(selector.policy.is_off() && selector.policy.limit.is_blocked()) =>
                {
                    Err(Skip::Blocked)
                }
                _ if selector.policy.is_off() => Err(Skip::Off),
                _ if is_charged => Ok(Explanation { key: key.into_vec(), limit, cost, priority }),
                _ => Err(Skip::Unlimited),
            }
        };
        // A policy applies if it does in any reading.
        let in_any_reading = |selector: &Selector| {
            let mut result = explain(selector);
            while facts.readings.advance() {
                result = match (result, explain(selector)) {
                    (Err(Skip::Blocked), _) | (_, Err(Skip::Blocked)) => Err(Skip::Blocked),
                    (earlier, later) => earlier.or_else(|skip| later.map_err(|_| skip)),
                };
            }
            result
        };
        self.selectors.iter().map(in_any_reading).collect()
    }

    /// The caller's account under a policy that applies.
    pub(super) fn account(&self, facts: &impl Facts, selector: &Selector) -> Result<Account, Skip> {
        let mut key = KeyParts::new();
        facts.key(selector, &mut key)?;
        let hash = self.counters.hash(&key);
        account(facts, selector, key, hash)
    }
}

fn account(
    facts: &impl Facts,
    selector: &Selector,
    key: KeyParts<'_>,
    hash: KeyHash,
) -> Result<Account, Skip> {
    let allowance = allowance(facts, selector, &key)?;
    let limit = selector.policy.charged_limit(allowance);
    let charge = priced(facts, selector, hash, limit)?;
    Ok(Account {
        charge,
        allowance,
        is_charged: limit.is_some(),
        is_noted: false,
        is_own: false,
        key: owned(key),
    })
}

#[inline]
pub(super) fn owned(key: KeyParts<'_>) -> KeyParts<'static> {
    let mut owned = KeyParts::new();
    for part in key {
        owned.push(part.into_owned());
    }
    owned
}

/// What the app, the file's overrides or the plan give this caller, in that order. But the app cannot let
/// in a caller whom the file blocks.
#[inline(always)]
pub(super) fn allowance(
    facts: &impl Facts,
    selector: &Selector,
    key: &[KeyPart<'_>],
) -> Result<Allowance, Fault> {
    let in_file = match (selector.overridden(key), &selector.plan_source) {
        (Some(overridden), _) => overridden,
        (None, Some(source)) => selector.planned(facts.plan(selector, source)?.as_deref()),
        (None, None) => selector.policy.limit.into(),
    };
    match facts.own_limit(selector) {
        Some(own) if in_file != Allowance::Blocked => {
            selector.policy.accepted(own).ok_or_else(|| Fault::of_limit(&selector.policy, own))
        }
        _ => Ok(in_file),
    }
}

/// The policy's usual charge with all that varies. With no `limit`, it keeps the policy's own.
#[inline(always)]
pub(super) fn priced(
    facts: &impl Facts,
    selector: &Selector,
    key: KeyHash,
    limit: Option<Limit>,
) -> Result<Charge, Fault> {
    let mut charge = selector.usual;
    (charge.key, charge.limit) = (key, limit.unwrap_or(charge.limit));
    if !selector.policy.is_concurrency() {
        charge.cost = facts.cost(selector)?;
    }
    // Any price above one may be an estimate, which events have to leave out until it is settled.
    charge.refundable |= charge.cost > 1 && selector.needs.final_prices;
    charge.limits_vary |= facts.own_limit(selector).is_some();
    if !selector.priorities.is_empty() {
        charge.priority = facts.priority(selector)?;
    }
    match facts.billing_date().filter(|_| selector.takes_billing_day) {
        Some(date @ BillingDate { day: 1..=31, .. }) => charge.set_billing_date(date),
        Some(BillingDate { day, .. }) if charge.limit.period().months().is_some() => {
            return Err(Fault::WrongBillingDay(day));
        }
        _ => {}
    }
    Ok(charge)
}
