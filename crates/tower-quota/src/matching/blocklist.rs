//! The identities and addresses that are banned everywhere, and whether a request has one of them.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use smallvec::SmallVec;
use tower_quota_core::KeyPart;

use super::Matcher;
use super::facts::RequestFacts;
use super::request::{Head, View};
use crate::config::{PLAN, Source};
use crate::syntax::address::{Prefixes, SortedRanges};
use crate::syntax::pattern::Patterns;
use crate::syntax::spelling::any_case;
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

    /// For a range, whether its first address is in one.
    pub(crate) fn has(&self, banned: &Banned) -> bool {
        match banned {
            Banned::Range(range) => self.ranges.hold(range.addr()),
            Banned::Value(name, value) => {
                self.values.get(name).is_some_and(|all| all.contains(value))
            }
        }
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
                self.fingerprints_of(name, address).any(|one| banned.contains(&one))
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

    /// Those that an address has as the part `name` of a key.
    pub(crate) fn fingerprints_of(&self, name: &str, address: IpAddr) -> impl Iterator<Item = u64> {
        self.prefixes_under(name)
            .into_iter()
            .map(move |prefixes| self.fingerprint(KeyPart::Address(prefixes.key(address))))
    }

    /// The different prefixes of the policies whose key has the part `name`.
    pub(crate) fn prefixes_under(&self, name: &str) -> SmallVec<[Prefixes; 4]> {
        let mut all = SmallVec::new();
        for selector in &self.selectors {
            let has_part =
                selector.policy.definition.key.iter().any(|part| word::same(part.name(), name));
            if has_part && !all.contains(&selector.prefixes) {
                all.push(selector.prefixes);
            }
        }
        all
    }

    /// Whether every request from `address` is exempt from `policy`, or with none, from all policies.
    pub(crate) fn exempts(&self, address: IpAddr, policy: Option<&str>) -> bool {
        self.exemptions.iter().any(|(exemption, _)| {
            let is_named =
                |name: &String| policy.is_some_and(|policy| name.eq_ignore_ascii_case(policy));
            (exemption.paths.is_empty() && exemption.methods.is_empty())
                && exemption.ips.iter().any(|range| range.contains(&address.to_canonical()))
                && (exemption.policies.is_empty() || exemption.policies.iter().any(is_named))
        })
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
                is_found |= word::same(name, PLAN)
                    && banned.contains(&self.fingerprint(KeyPart::Value(any_case(&value))));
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
