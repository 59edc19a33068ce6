//! The identities and addresses that are banned everywhere, and whether a request has one of them.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use tower_quota_core::KeyPart;

use super::Matcher;
use super::facts::RequestFacts;
use super::request::{Head, View};
use crate::config::Source;
use crate::syntax::address::SortedRanges;
use crate::syntax::pattern::Patterns;
use crate::syntax::word;

/// Stands for the policy of a ban everywhere. No policy can have this name.
pub(crate) const EVERYWHERE: &str = "*";

/// What one ban everywhere is for.
#[derive(Clone, PartialEq)]
pub(crate) enum Banned {
    Range(IpNet),
    /// The [canonical](word::canonical) name of an identity or of `ip`, and the fingerprint of its value.
    Value(String, u64),
}

#[derive(Default)]
pub(crate) struct Blocklist {
    ranges: SortedRanges,
    values: HashMap<String, HashSet<u64>>,
}

impl Blocklist {
    pub(crate) fn new(all: impl IntoIterator<Item = Banned>) -> Self {
        let (mut ranges, mut values) = (Vec::new(), HashMap::<_, HashSet<_>>::new());
        for banned in all {
            match banned {
                Banned::Range(range) => ranges.push(range),
                Banned::Value(name, value) => _ = values.entry(name).or_default().insert(value),
            }
        }
        Self { ranges: SortedRanges::new(ranges), values }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.values.is_empty()
    }
}

impl Matcher {
    /// Whether the request has an address or any value that is on the list, and is not exempt.
    pub(crate) fn is_banned(&self, head: &Head<'_>, list: &Blocklist) -> bool {
        let view = View::new(head, &self.finder);
        let address = view.client().map(|client| client.address());
        let has_value = |(name, banned): (&String, &HashSet<u64>)| {
            // An address has a fingerprint as `ip`, and also where it stands in for an identity.
            address.is_some_and(|address| {
                self.fingerprints_of(address).any(|one| banned.contains(&one))
            }) || self.has_any_of(&view, name, banned)
        };
        (address.is_some_and(|address| list.ranges.hold(address))
            || list.values.iter().any(has_value))
            && !self.is_exempt(head)
    }

    /// Whether the request is exempt from every policy.
    pub(crate) fn is_exempt(&self, head: &Head<'_>) -> bool {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let mut exemptions = self.exemptions.iter().enumerate();
        exemptions.any(|(index, (exemption, _))| {
            exemption.policies.is_empty() && facts.is_exempt_by(index)
        })
    }

    /// One for each length of prefix that the policies have.
    pub(crate) fn fingerprints_of(&self, address: IpAddr) -> impl Iterator<Item = u64> {
        self.prefixes
            .iter()
            .map(move |prefixes| self.fingerprint(KeyPart::Address(prefixes.key(address))))
    }

    pub(crate) fn fingerprint(&self, part: KeyPart<'_>) -> u64 {
        self.counters.hash(&[part]).0[0]
    }

    fn has_any_of(&self, view: &View<'_>, name: &str, banned: &HashSet<u64>) -> bool {
        let Some((name, source)) =
            self.identities.iter().find(|(known, _)| word::same(known, name))
        else {
            return false;
        };
        let has_one = |patterns: &Patterns| {
            let mut is_found = false;
            view.each_value(name, source, patterns, |value| {
                is_found |= banned.contains(&self.fingerprint(KeyPart::Value(value)));
            });
            is_found
        };
        match source {
            Source::Path(_) => self.selectors.iter().any(|selector| has_one(&selector.patterns)),
            _ => has_one(&Patterns::new(&[])),
        }
    }
}
