//! From the facts of a request to its charges: each policy that applies gives a key, a limit and
//! a cost.

use std::sync::atomic::Ordering::Relaxed;

use tower_quota_core::{BillingDate, Charge, KeyHash, Priority};

use super::Matcher;
use super::accounts::{allowance, owned, priced};
use super::caller::Caller;
use super::facts::RequestFacts;
use super::grpc_methods::UnconfirmedGrpcMethod;
use super::request::{Head, Value, View};
use super::selection::{Account, KeyParts, MethodKind, Selection};
use super::selector::Selector;
use super::skip::{Fault, Skip};
use crate::config::{Allowance, Source};
use crate::policies::ActivePolicy;

/// What policies ask about a request. An HTTP request supplies them, and so does a [`Caller`].
pub(super) trait Facts {
    /// Whether all policies are asked about these same facts, so that those with the same key can share a hash.
    const SERVES_EVERY_POLICY: bool;

    fn applies(&self, selector: &Selector) -> Result<(), Skip>;

    /// Adds the value of each part of the key but `global`.
    fn key<'a>(&'a self, selector: &'a Selector, key: &mut KeyParts<'a>) -> Result<(), Skip>;

    /// Whether the app has given a limit, a billing day or a cost.
    fn has_own_terms(&self) -> bool;

    /// Whether the app has said who the caller is.
    fn is_identified(&self) -> bool;

    /// The limit that the app has given this caller.
    fn own_limit(&self, selector: &Selector) -> Option<Allowance>;

    fn billing_date(&self) -> Option<BillingDate>;

    fn plan(&self, selector: &Selector, source: &Source) -> Result<Option<Value<'_>>, Fault>;

    /// The cost that the app has given the request, or else the policy's.
    fn cost(&self, selector: &Selector) -> Result<u64, Fault>;

    fn priority(&self, _: &Selector) -> Result<Priority, Fault> {
        Ok(Priority::Normal)
    }
}

/// What the asker adds to the policies' own settings.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    /// Which policies to consider; all of them if there is none.
    pub(crate) wanted: Option<&'a dyn Fn(&ActivePolicy) -> bool>,
    pub(crate) refunds: Refunds,
    /// An unlimited caller gets an account too, since its allowance may yet be changed.
    pub(crate) keeps_unlimited: bool,
    /// Hears of the fault of a shadow policy, which stops nothing.
    pub(crate) on_shadow_fault: fn(&ActivePolicy, &Fault),
}

impl Scope<'_> {
    #[inline(always)]
    fn wants(&self, policy: &ActivePolicy) -> bool {
        self.wanted.is_none_or(|wanted| wanted(policy))
    }
}

/// Who may take a charge back, apart from its own policy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Refunds {
    Nobody,
    InnerLayer,
    Anybody,
}

/// The policy that cannot be applied, and why.
pub(crate) type Unmatched = Box<(usize, Fault)>;

impl Matcher {
    /// Adds a charge for each policy that applies to the request.
    #[inline(never)]
    pub(crate) fn select(
        &self,
        head: &Head<'_>,
        scope: &Scope<'_>,
        selection: &mut Selection,
    ) -> Result<(), Unmatched> {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let mut found = <_>::default();
        for &index in self.by_path.candidates(|| view.path(), &mut found) {
            let selector = &self.selectors[index];
            if !scope.wants(&selector.policy) {
                continue;
            }
            if selector.is_by_address
                && !facts.has_own_terms()
                && !selector.notes_limit(facts.is_identified())
                && let Some(client) = view.client()
            {
                let hash = || self.counters.hash(&[selector.address_key(client)]);
                let key = self
                    .known_hash::<RequestFacts<'_>>(selector, &selection.charges)
                    .unwrap_or_else(hash);
                add_usual(selector, key, selection);
            } else {
                self.consider(&facts, selector, scope, selection)?;
            }
        }
        if facts.has_unconfirmed_method.get() {
            self.note_unconfirmed_method(&facts, selection);
        }
        if facts.readings.are_several() {
            return self.add_other_readings(&facts, scope, selection);
        }
        if scope.refunds != Refunds::Nobody || !selection.is_plain {
            self.mark_refundable(scope.refunds, selection);
            note_bodies(&facts, selection);
        }
        Ok(())
    }

    #[cold]
    fn add_other_readings(
        &self,
        facts: &RequestFacts<'_>,
        scope: &Scope<'_>,
        selection: &mut Selection,
    ) -> Result<(), Unmatched> {
        while facts.readings.advance() {
            for selector in self.selectors.iter().filter(|selector| scope.wants(&selector.policy)) {
                let mut own = Selection::new();
                self.consider(facts, selector, scope, &mut own)?;
                // A request takes one seat, whoever it is from.
                selection.merge(own, !selector.policy.definition.is_adaptive());
            }
        }
        // A refusal under a further key takes the earlier charges back, as one by an inner layer does.
        let mut next = Some(selection);
        while let Some(selection) = next {
            let refunds =
                if selection.further.is_some() { Refunds::InnerLayer } else { scope.refunds };
            self.mark_refundable(refunds, selection);
            note_bodies(facts, selection);
            next = selection.further.as_deref_mut();
        }
        Ok(())
    }

    /// Adds the charge of a handler's caller under one policy.
    pub(crate) fn select_caller(
        &self,
        caller: &Caller,
        policy: &ActivePolicy,
        scope: &Scope<'_>,
        selection: &mut Selection,
    ) -> Result<(), Unmatched> {
        self.consider(
            &*self.resolve(caller, policy),
            &self.selectors[policy.index],
            scope,
            selection,
        )?;
        // Under `count_bytes` the cost stands for the request's body, and `Permit::finish` adds the response's.
        if policy.counts_request_bytes() {
            let own = selection.asked().filter(|charge| charge.policy == policy.index);
            selection.upload_bytes =
                own.map(|charge| charge.cost).fold(selection.upload_bytes, u64::max);
        }
        self.mark_refundable(scope.refunds, selection);
        Ok(())
    }

    /// A fault stops the request, but that of a shadow policy is only reported.
    #[inline(never)]
    fn consider(
        &self,
        facts: &impl Facts,
        selector: &Selector,
        scope: &Scope<'_>,
        selection: &mut Selection,
    ) -> Result<(), Unmatched> {
        // A second value must not be a way around the bans and the meter, which go on under a switch.
        let hides_caller =
            |fault: &Fault| selector.policy.forbids && matches!(fault, Fault::IdentityAmbiguous(_));
        match self.add(facts, selector, scope, selection) {
            Err(Skip::Fault(fault)) if selector.policy.rule.shadow && !hides_caller(&fault) => {
                (scope.on_shadow_fault)(&selector.policy, &fault)
            }
            Err(Skip::Fault(fault)) => return Err(Box::new((selector.policy.index, fault))),
            Ok(()) | Err(_) => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn add<F: Facts>(
        &self,
        facts: &F,
        selector: &Selector,
        scope: &Scope<'_>,
        selection: &mut Selection,
    ) -> Result<(), Skip> {
        if !selector.is_unconditional {
            facts.applies(selector)?;
        }
        if selector.varies || facts.has_own_terms() || selector.notes_limit(facts.is_identified()) {
            return self.add_varying(facts, selector, scope, selection);
        }
        let key = match self.known_hash::<F>(selector, &selection.charges) {
            Some(hash) => hash,
            None => {
                let mut key = KeyParts::new();
                facts.key(selector, &mut key)?;
                self.counters.hash(&key)
            }
        };
        add_usual(selector, key, selection);
        Ok(())
    }

    #[inline(never)]
    fn add_varying<F: Facts>(
        &self,
        facts: &F,
        selector: &Selector,
        scope: &Scope<'_>,
        selection: &mut Selection,
    ) -> Result<(), Skip> {
        let mut key = KeyParts::new();
        facts.key(selector, &mut key)?;
        let allowance = allowance(facts, selector, &key)?;
        let limit = selector.policy.charged_limit(allowance);
        if !selector.notes_limit(true) && facts.own_limit(selector).is_some() {
            selector.has_own_limits.store(true, Relaxed);
        }
        let is_noted = selector.notes_limit(facts.is_identified());
        let has_account = selector.needs.accounts
            || is_noted
            || allowance == Allowance::Blocked
            || limit.is_none() && scope.keeps_unlimited;
        if limit.is_none() && !has_account {
            return Ok(());
        }
        let hash = self.known_hash::<F>(selector, &selection.charges);
        let charge =
            priced(facts, selector, hash.unwrap_or_else(|| self.counters.hash(&key)), limit)?;
        if limit.is_some() {
            selection.charges.push(charge);
        }
        if has_account {
            selection.accounts.reserve_exact(1);
            selection.accounts.push(Account {
                charge,
                allowance,
                is_charged: limit.is_some(),
                is_noted,
                is_own: facts.own_limit(selector) == Some(allowance),
                key: owned(key),
            });
        }
        selection.is_plain &= selector.is_plain && !has_account;
        Ok(())
    }

    /// A key is hashed once: `earlier` has the request's charges so far.
    #[inline(always)]
    fn known_hash<F: Facts>(&self, selector: &Selector, earlier: &[Charge]) -> Option<KeyHash> {
        let is_first_with_its_key = selector.key_class == selector.usual.policy;
        if is_first_with_its_key || !F::SERVES_EVERY_POLICY {
            return None;
        }
        let has_same_key =
            |charge: &&Charge| self.selectors[charge.policy].key_class == selector.key_class;
        earlier.iter().find(has_same_key).map(|charge| charge.key)
    }

    fn mark_refundable(&self, refunds: Refunds, selection: &mut Selection) {
        // A caller who leaves a leaky bucket's queue is refunded under every policy.
        let marks_all = refunds == Refunds::Anybody
            || selection.charges.iter().any(|charge| self.selectors[charge.policy].policy.delays());
        let mut is_plain = selection.is_plain;
        for charge in selection.all_charges() {
            if marks_all
                || refunds == Refunds::InnerLayer
                    && self.selectors[charge.policy].marks_outer_charges()
            {
                (charge.refundable, is_plain) = (true, false);
            }
        }
        selection.is_plain = is_plain;
    }

    #[cold]
    fn note_unconfirmed_method(&self, facts: &RequestFacts<'_>, selection: &mut Selection) {
        facts.assumes_method_exists.set(true);
        let accounts = selection
            .asked()
            .filter_map(|charge| self.account(facts, &self.selectors[charge.policy]).ok());
        let method = UnconfirmedGrpcMethod::new(
            &self.grpc_methods,
            facts.request.path().sent,
            accounts.collect(),
        );
        (selection.unconfirmed, selection.is_plain) = (Some(Box::new(method)), false);
    }
}

fn note_bodies(facts: &RequestFacts<'_>, selection: &mut Selection) {
    selection.is_open_ended = facts.is_open_ended.get();
    selection.upload_bytes = facts.upload_bytes.get();
    selection.method = MethodKind::of(facts.request.head.method);
}

#[inline(always)]
fn add_usual(selector: &Selector, key: KeyHash, selection: &mut Selection) {
    selection.is_plain &= selector.is_plain;
    let charges = &mut selection.charges;
    // Knowing that there is room, the compiler copies the charge straight to its place.
    if !charges.spilled() && charges.len() < charges.inline_size() {
        charges.push(selector.usual.with_key(key));
    } else {
        charges.extend([selector.usual.with_key(key)]);
    }
}
