//! The facts of an HTTP request.

use std::cell::Cell;

use tower_quota_core::{BillingDate, Cost, KeyPart, Priority};
use tower_quota_wire::Grpc;

use super::conditions::{ActiveCase, Subject, Test, Wanted};
use super::readings::{Choices, Readings};
use super::request::{Client, Routing, Value, View};
use super::select::Facts;
use super::selection::KeyParts;
use super::selector::Selector;
use super::skip::{Fault, Skip};
use super::{Matcher, warn_of_no_identity};
use crate::config::{Allowance, Key, Missing, PLAN, Source};
use crate::extension::Identity;
use crate::syntax::address::is_within;
use crate::syntax::pattern::{Patterns, breadth, has_rest};

/// The route of every path that no pattern matches.
const UNMATCHED: &str = "unmatched";

pub(super) struct RequestFacts<'a> {
    matcher: &'a Matcher,
    pub(super) request: &'a View<'a>,
    cost: Option<&'a Cost>,
    has_own_terms: bool,
    /// Which of the first 64 exemptions have been tried, and which of those the request meets.
    exemptions: Cell<(u64, u64)>,
    pub(super) readings: Readings,
    /// A key has taken a gRPC service's shared route, since the method is not yet known to exist.
    pub(super) has_unconfirmed_method: Cell<bool>,
    /// Makes keys as they would be if the method were known to exist.
    pub(super) assumes_method_exists: Cell<bool>,
    /// A charge is for a body that may be longer than it has said.
    pub(super) is_open_ended: Cell<bool>,
    /// The bytes of the request's body that are charged up front.
    pub(super) upload_bytes: Cell<u64>,
}

impl<'a> RequestFacts<'a> {
    #[inline(always)]
    pub(super) fn new(matcher: &'a Matcher, request: &'a View<'a>) -> Self {
        let cost = request.head.extensions.get();
        let has_terms =
            |identity: &&Identity| !identity.limits.is_empty() || identity.billing_date.is_some();
        let with_terms = request.identity.filter(has_terms);
        if let Some(identity) = with_terms {
            matcher.warn_of_unknown_policies(identity);
        }
        if let Some(cost) = cost {
            matcher.warn_of_unknown_units(cost);
        }
        Self {
            matcher,
            request,
            cost,
            has_own_terms: with_terms.is_some() || cost.is_some(),
            exemptions: Cell::default(),
            readings: Readings::default(),
            has_unconfirmed_method: false.into(),
            assumes_method_exists: false.into(),
            is_open_ended: false.into(),
            upload_bytes: 0.into(),
        }
    }

    pub(super) fn is_exempt_by(&self, index: usize) -> bool {
        let ((tried, met), bit) = (self.exemptions.get(), if index < 64 { 1 << index } else { 0 });
        if tried & bit != 0 {
            return met & bit != 0;
        }
        let is_met = self.matcher.exemptions[index].covers(self.request);
        self.exemptions.set((tried | bit, if is_met { met | bit } else { met }));
        is_met
    }

    fn passes(&self, selector: &Selector, test: &Test) -> Result<bool, Fault> {
        let is_met = match &test.subject {
            Subject::Address(ranges) => is_within(self.client()?.address(), ranges),
            Subject::Identity { name, source, wanted } => {
                let needs_value = !test.is_negated && !matches!(wanted, Wanted::Any);
                if needs_value && *source == Source::Extension && self.request.identity.is_none() {
                    warn_of_no_identity(selector);
                }
                let mut results = Choices::new();
                wanted.try_on(self.request, name, source, &selector.patterns, |is_met| {
                    results.add(is_met)
                });
                self.readings.pick(results).unwrap_or(false)
            }
        };
        Ok(is_met != test.is_negated)
    }

    /// Whether the policy is for this caller, whatever the request's path and method are.
    #[inline]
    pub(super) fn is_for_caller(&self, selector: &Selector) -> Result<(), Skip> {
        if selector.exemptions.iter().any(|&index| self.is_exempt_by(index)) {
            return Err(Skip::Exempt);
        }
        self.failed_condition(selector)?.map_or(Ok(()), |index| Err(Skip::Condition(index)))
    }

    #[inline]
    pub(super) fn failed_condition(&self, selector: &Selector) -> Result<Option<usize>, Fault> {
        selector.conditions.failure(|test| self.passes(selector, test))
    }

    /// The value of the first of `cases` that matches. If the path's forms differ in that, `worse`
    /// picks between them, so that no spelling gains anything.
    fn choose<T: Copy>(
        &self,
        selector: &Selector,
        cases: &[ActiveCase<T>],
        usual: T,
        worse: fn(T, T) -> T,
    ) -> Result<T, Fault> {
        let first = |covers: &dyn Fn(&Patterns) -> bool| {
            for case in cases
                .iter()
                .filter(|case| self.request.method_in(&case.methods) && covers(&case.patterns))
            {
                if case.tests.failure(|test| self.passes(selector, test))?.is_none() {
                    return Ok(Some(case.value));
                }
            }
            Ok::<_, Fault>(None)
        };
        if cases.iter().all(|case| case.patterns.is_empty()) {
            return Ok(first(&|_| true)?.unwrap_or(usual));
        }
        let mut chosen = None;
        let mut add = |value| chosen = Some(chosen.map_or(value, |other| worse(other, value)));
        for form in self.request.path().iter() {
            add(first(&|patterns| patterns.cover(form))?.unwrap_or(usual));
        }
        // Without its suffix, `/feed.xml` matches no case, and must not lose its own for that.
        for form in &self.request.path().loose {
            if let Some(value) = first(&|patterns| patterns.cover_any_case(form))? {
                add(value);
            }
        }
        Ok(chosen.unwrap_or(usual))
    }

    #[inline(always)]
    fn client(&self) -> Result<Client, Fault> {
        self.request.client().ok_or_else(|| self.request.no_client())
    }

    #[inline(always)]
    fn address(&self, selector: &Selector) -> Result<KeyPart<'a>, Fault> {
        Ok(selector.address_key(self.client()?))
    }

    /// The request's length, unless the app gives its `own`. If the response counts, it is at least one byte, so
    /// that a caller with nothing left is refused.
    fn bytes(&self, selector: &Selector, own: Option<u64>) -> Result<u64, Fault> {
        let length = match own {
            _ if !selector.policy.counts_request_bytes() => return Ok(1),
            Some(own) => own,
            None => {
                let (length, is_open_ended) = self.request.head.body_bytes()?;
                self.is_open_ended.set(is_open_ended);
                length
            }
        };
        self.upload_bytes.set(length);
        Ok(length.max(selector.policy.counts_response_bytes().into()))
    }

    fn route<'p>(&'p self, selector: &'p Selector) -> Result<&'p str, Fault> {
        let own = || {
            selector.patterns.narrowest(self.request.path()).map(|pattern| pattern.text.as_str())
        };
        let is_grpc =
            || Grpc::of_request(self.request.head.method, self.request.head.headers).is_some();
        let route = match self.request.routing() {
            // Whatever is behind a `{*rest}` does its own routing, which only `paths` can describe.
            Routing::Matched(route) if has_rest(route) => {
                own().filter(|own| breadth(own).lt(breadth(route))).unwrap_or(route)
            }
            Routing::Matched(route) => route,
            Routing::NoRouter if !is_grpc() => own().ok_or(Fault::NoRoute)?,
            Routing::NoRouter | Routing::Fallback => own().unwrap_or(UNMATCHED),
        };
        // A gRPC service is routed as `/name/{*rest}` or `/package.Name/{method}`.
        if route == UNMATCHED
            || has_rest(route)
            || route.ends_with('}') && route.bytes().any(|byte| byte == b'.')
        {
            let (methods, path) = (&self.matcher.grpc_methods, self.request.path());
            if self.assumes_method_exists.get() || methods.contains(path.sent) {
                return Ok(path.sent);
            }
            self.has_unconfirmed_method.set(is_grpc() && methods.has_room());
        }
        Ok(route)
    }

    /// The value of an identity, or `None` if it is absent or empty. Whoever sends two different values
    /// is refused, except in cookies, which a browser's user cannot choose.
    #[inline]
    fn identity(
        &self,
        selector: &Selector,
        name: &str,
        source: &Source,
    ) -> Result<Option<Value<'a>>, Fault> {
        let ambiguous = || Err(Fault::IdentityAmbiguous(name.to_owned()));
        if let Source::Cookie(_) = source {
            let values = self.cookies(selector, name, source);
            return if values.are_too_many() {
                ambiguous()
            } else {
                Ok(self.readings.pick(values))
            };
        }
        let (mut first, mut differ) = (None, false);
        self.request.each_value(name, source, &selector.patterns, |value| match &first {
            None => first = Some(value),
            Some(first) => differ |= *first != value,
        });
        if differ { ambiguous() } else { Ok(first.filter(|value| !value.is_empty())) }
    }

    #[inline(never)]
    fn cookies(&self, selector: &Selector, name: &str, source: &Source) -> Choices<Value<'a>> {
        let mut values = Choices::new();
        self.request.each_value(name, source, &selector.patterns, |value| {
            if !value.is_empty() {
                values.add(value);
            }
        });
        values
    }
}

impl Facts for RequestFacts<'_> {
    const SERVES_EVERY_POLICY: bool = true;

    fn applies(&self, selector: &Selector) -> Result<(), Skip> {
        if !selector.patterns.is_empty() && !selector.patterns.cover_some(self.request.path()) {
            return Err(Skip::Path);
        }
        if !self.request.method_in(&selector.policy.definition.methods) {
            return Err(Skip::Method);
        }
        self.is_for_caller(selector)
    }

    #[inline(always)]
    fn key<'a>(&'a self, selector: &'a Selector, key: &mut KeyParts<'a>) -> Result<(), Skip> {
        for (part, source) in selector.policy.definition.key.iter().zip(&selector.sources) {
            key.push(match (part, source) {
                (Key::Ip, _) => self.address(selector)?,
                (Key::Method, _) => selector.method(self.request.head.method.as_str()).into(),
                (Key::Route, _) => self.route(selector)?.into(),
                (Key::Identity(name), Some(source)) => {
                    match (
                        self.identity(selector, name, source)?,
                        selector.policy.definition.missing,
                    ) {
                        (Some(value), _) => KeyPart::Value(value),
                        (None, Some(Missing::Skip)) => return Err(Skip::Missing),
                        (None, Some(Missing::Reject)) => {
                            return Err(Fault::IdentityMissing(name.clone()).into());
                        }
                        (None, None) if *source == Source::Extension => {
                            return Err(Fault::NoIdentity(name.clone()).into());
                        }
                        (None, None | Some(Missing::Ip)) => self.address(selector)?,
                    }
                }
                (Key::Manual, _) => return Err(Skip::Manual),
                (Key::Global | Key::Identity(_), _) => continue,
            });
        }
        Ok(())
    }

    #[inline]
    fn has_own_terms(&self) -> bool {
        self.has_own_terms
    }

    #[inline]
    fn is_identified(&self) -> bool {
        self.request.identity.is_some()
    }

    #[inline]
    fn own_limit(&self, selector: &Selector) -> Option<Allowance> {
        self.request.identity?.limit(selector.policy.name())
    }

    #[inline]
    fn billing_date(&self) -> Option<BillingDate> {
        self.request.identity?.billing_date
    }

    fn plan(&self, selector: &Selector, source: &Source) -> Result<Option<Value<'_>>, Fault> {
        self.identity(selector, PLAN, source)
    }

    #[inline]
    fn cost(&self, selector: &Selector) -> Result<u64, Fault> {
        let usual = selector.policy.definition.effective_cost();
        match self.cost.and_then(|cost| cost.get(&selector.policy.unit)) {
            own if selector.policy.definition.count_bytes.is_some() => self.bytes(selector, own),
            Some(cost) => Ok(cost),
            None if selector.costs.is_empty() => Ok(usual),
            None => self.choose(selector, &selector.costs, usual, u64::max),
        }
    }

    fn priority(&self, selector: &Selector) -> Result<Priority, Fault> {
        self.choose(selector, &selector.priorities, Priority::Normal, Priority::min)
    }
}
