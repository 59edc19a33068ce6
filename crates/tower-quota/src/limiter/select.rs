//! From the facts of a request to its charges: each policy that applies gives a key, a limit and
//! a cost.

use http::Request;
use smallvec::SmallVec;
use tower_quota_core::{Charge, KeyHash, KeyPart, Limit, Period, Priority};

use super::account::Account;
use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::caller::Caller;
use super::facts::RequestFacts;
use super::grpc_methods::Unproven;
use super::shadow::report_shadow_fault;
use super::skip::{Fault, Skip};
use crate::policy::{Allowance, Source};
use crate::request::{Value, View};

pub(super) type KeyParts<'a> = SmallVec<[KeyPart<'a>; 2]>;

/// What policies ask about a request. An HTTP request supplies them, and so does a
/// [`Caller`](crate::Caller).
pub(super) trait Facts {
    fn applies(&self, policy: &ActivePolicy) -> Result<(), Skip>;

    /// Adds the value of each part of the key but `global`.
    fn key<'a>(&'a self, policy: &'a ActivePolicy, key: &mut KeyParts<'a>) -> Result<(), Skip>;

    /// The limit that the app has given this caller.
    fn own_limit(&self, policy: &ActivePolicy) -> Option<Limit>;

    fn billing_day(&self) -> Option<u8>;

    fn plan(&self, policy: &ActivePolicy, source: &Source) -> Result<Option<Value<'_>>, Fault>;

    /// The cost that the app has given the request, or else the policy's.
    fn cost(&self, policy: &ActivePolicy) -> Result<u64, Fault>;

    fn priority(&self, _: &ActivePolicy) -> Result<Priority, Fault> {
        Ok(Priority::Normal)
    }
}

/// What a request asks of the policies that apply to it.
#[derive(Default)]
pub(super) struct Selection {
    /// In file order.
    pub(super) charges: Vec<Charge>,
    /// Usually empty.
    pub(super) accounts: Vec<Account>,
}

impl ActivePolicies {
    /// Adds the charges of an HTTP request under the policies that are `wanted`.
    #[inline(always)]
    pub(super) fn select_for<B>(
        &self,
        request: &Request<B>,
        wanted: impl Fn(&ActivePolicy) -> bool,
        refundable: bool,
        selection: &mut Selection,
    ) -> Result<Option<Box<Unproven>>, (&ActivePolicy, Fault)> {
        let view = View::new(request, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let candidates = self.by_path.candidates(|| view.path());
        let policies = candidates.iter().map(|&index| &self.policies[index]);
        self.select(&facts, policies.filter(|policy| wanted(policy)), refundable, selection)?;
        Ok(Unproven::of(self, &facts, &selection.charges))
    }

    /// Adds a charge for each of `policies` that applies, or names the first that cannot be applied.
    #[inline]
    pub(super) fn select<'a>(
        &self,
        facts: &impl Facts,
        policies: impl Iterator<Item = &'a ActivePolicy>,
        mut refundable: bool,
        selection: &mut Selection,
    ) -> Result<(), (&'a ActivePolicy, Fault)> {
        for policy in policies {
            match self.add_policy(facts, policy, selection) {
                // A caller who leaves a leaky bucket's queue is refunded under every policy.
                Ok(()) => refundable |= policy.delays,
                Err(Skip::Fault(fault)) => unless_shadow(policy, fault)?,
                Err(_) => {}
            }
        }
        if refundable {
            selection.charges.iter_mut().for_each(|charge| charge.refundable = true);
            selection.accounts.iter_mut().for_each(|account| account.charge.refundable = true);
        }
        Ok(())
    }

    #[inline(always)]
    fn add_policy(
        &self,
        facts: &impl Facts,
        policy: &ActivePolicy,
        selection: &mut Selection,
    ) -> Result<(), Skip> {
        if policy.is_watched() {
            facts.applies(policy)?;
        } else {
            match self.charge(facts, policy, &selection.charges) {
                Ok(charge) => {
                    selection.charges.push(charge);
                    return Ok(());
                }
                // A ban or an override may yet apply to it.
                Err(Skip::Unlimited) if !self.orders.is_empty() => {}
                Err(Skip::Blocked) => {}
                Err(skip) => return Err(skip),
            }
        }
        self.add_account(facts, policy, selection)
    }

    #[inline(never)]
    fn add_account(
        &self,
        facts: &impl Facts,
        policy: &ActivePolicy,
        selection: &mut Selection,
    ) -> Result<(), Skip> {
        let account = self.account(facts, policy)?;
        if account.is_charged {
            selection.charges.push(account.charge);
        }
        selection.accounts.reserve_exact(1);
        selection.accounts.push(account);
        Ok(())
    }

    /// A key is hashed once: `earlier` has the request's charges so far.
    #[inline(always)]
    pub(super) fn charge(
        &self,
        facts: &impl Facts,
        policy: &ActivePolicy,
        earlier: &[Charge],
    ) -> Result<Charge, Skip> {
        facts.applies(policy)?;
        let same_key = earlier
            .iter()
            .find(|charge| self.policies[charge.policy].key_class == policy.key_class);
        let mut key = KeyParts::new();
        if same_key.is_none() || !policy.overrides.is_empty() {
            facts.key(policy, &mut key)?;
        }
        let limit = policy.charged_limit(allowance(facts, policy, &key)?)?;
        let hash = same_key.map_or_else(|| self.counters.hash(&key), |charge| charge.key);
        Ok(priced(facts, policy, hash, limit)?)
    }

    /// The caller's account under a policy that applies.
    #[inline(always)]
    pub(super) fn account(
        &self,
        facts: &impl Facts,
        policy: &ActivePolicy,
    ) -> Result<Account, Skip> {
        let mut key = KeyParts::new();
        facts.key(policy, &mut key)?;
        let allowance = allowance(facts, policy, &key)?;
        let limit = policy.charged_limit(allowance).ok();
        let charge =
            priced(facts, policy, self.counters.hash(&key), limit.unwrap_or(policy.limit))?;
        let key = key.into_iter().map(KeyPart::into_owned).collect();
        Ok(Account { charge, allowance, is_charged: limit.is_some(), key })
    }

    pub(super) fn account_of(
        &self,
        caller: &Caller,
        policy: &ActivePolicy,
    ) -> Result<Account, Fault> {
        self.account(caller, policy)
            .map_err(|skip| if let Skip::Fault(fault) = skip { fault } else { Fault::WrongCaller })
    }
}

/// A fault stops the request, but that of a shadow policy is only reported.
#[cold]
fn unless_shadow(policy: &ActivePolicy, fault: Fault) -> Result<(), (&ActivePolicy, Fault)> {
    if !policy.is_shadow {
        return Err((policy, fault));
    }
    report_shadow_fault(policy, &fault);
    Ok(())
}

/// What the app, the file's overrides or the plan give this caller, in that order.
#[inline(always)]
fn allowance(
    facts: &impl Facts,
    policy: &ActivePolicy,
    key: &[KeyPart<'_>],
) -> Result<Allowance, Fault> {
    Ok(match (facts.own_limit(policy), policy.overridden(key), &policy.plan_source) {
        (Some(own), ..) => policy.own_limit(own)?.into(),
        (None, Some(overridden), _) => overridden,
        (None, None, Some(source)) => policy.planned(facts.plan(policy, source)?.as_deref()),
        (None, None, None) => policy.limit.into(),
    })
}

#[inline(always)]
fn priced(
    facts: &impl Facts,
    policy: &ActivePolicy,
    key: KeyHash,
    limit: Limit,
) -> Result<Charge, Fault> {
    let cost = if policy.is_concurrency { 1 } else { facts.cost(policy)? };
    let mut charge = Charge::new(policy.index, key, limit, cost);
    // Any price above one may be an estimate, which events have to leave out until it is settled.
    charge.refundable = policy.refundable || cost > 1 && policy.claims.is_some();
    charge.limits_vary = policy.has_plans || facts.own_limit(policy).is_some();
    if !policy.priorities.is_empty() {
        charge.priority = facts.priority(policy)?;
    }
    match facts.billing_day().filter(|_| policy.takes_billing_day) {
        Some(day @ 1..=31) => charge.billing_day = day,
        Some(day) if limit.period() == Period::Month => return Err(Fault::WrongBillingDay(day)),
        _ => {}
    }
    Ok(charge)
}
