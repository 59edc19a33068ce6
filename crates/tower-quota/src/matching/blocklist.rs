//! The identities and addresses that are banned everywhere, and whether a request has one of them.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use smallvec::SmallVec;
use tower_quota_core::KeyPart;

use super::Matcher;
use super::facts::RequestFacts;
use super::request::{ClientFinder, Head, View};
use crate::config::{ClientIp, Exemption, PLAN, Source};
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
    /// The request's address or value that is on the list, unless the request is exempt.
    pub(crate) fn banned(&self, head: &Head<'_>, list: &Blocklist) -> Option<Banned> {
        let view = View::new(head, &self.finder);
        let address = view.client().map(|client| client.address());
        let by_value = |(name, banned): (&String, &HashSet<u64>)| {
            let own = self.fingerprints_in(&view, name);
            if !own.is_empty() {
                return own
                    .into_iter()
                    .find(|one| banned.contains(one))
                    .map(|one| Banned::Value(name.clone(), one));
            }
            // An address has a fingerprint as `ip`, and also where it stands in for an identity.
            let is_banned = |&address: &IpAddr| {
                self.fingerprints_of(name, address).any(|one| banned.contains(&one))
            };
            address.filter(is_banned).map(|address| Banned::Range(address.into()))
        };
        let found = match address.filter(|&address| list.ranges.hold(address)) {
            Some(address) => Some(Banned::Range(address.into())),
            None => list.values.iter().find_map(by_value),
        };
        found.filter(|_| !self.is_exempt(head))
    }

    /// Whether the request is exempt from every policy.
    pub(crate) fn is_exempt(&self, head: &Head<'_>) -> bool {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let mut exemptions = self.exemptions.iter().enumerate();
        exemptions.any(|(index, exemption)| {
            exemption.definition.policies.is_empty()
                && !exemption.is_by_suffix
                && facts.is_exempt_by(index)
        })
    }

    /// The fingerprints that an address has as the part `name` of a key.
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
        let mut bare = http::Request::new(());
        bare.extensions_mut().insert(SocketAddr::new(address, 0));
        let (head, direct) = (Head::of(&bare), ClientFinder::new(&ClientIp::default()));
        self.exemptions.iter().any(|exemption| {
            let Exemption { paths, methods, when, policies, .. } = &exemption.definition;
            paths.is_empty()
                && methods.is_empty()
                && when.conditions().all(|(name, condition)| condition.ranges(name).is_some())
                && policy.map_or(policies.is_empty(), |policy| exemption.definition.names(policy))
                && exemption.covers(&View::new(&head, &direct))
        })
    }

    pub(crate) fn fingerprint(&self, part: KeyPart<'_>) -> u64 {
        self.counters.hash(&[part]).0[0]
    }

    /// The fingerprints of every value that the request has for the identity `name`.
    fn fingerprints_in(&self, view: &View<'_>, name: &str) -> SmallVec<[u64; 2]> {
        let mut all = SmallVec::new();
        let Some((name, source)) =
            self.identities.iter().find(|(known, _)| word::same(known, name))
        else {
            return all;
        };
        let mut add = |patterns: &Patterns| {
            view.each_value(name, source, patterns, |value| {
                if word::same(name, PLAN) {
                    all.push(self.fingerprint(KeyPart::Value(any_case(&value))));
                }
                if !value.is_empty() {
                    all.push(self.fingerprint(KeyPart::Value(value)));
                }
            });
        };
        match source {
            Source::Path(_) => self.selectors.iter().for_each(|selector| add(&selector.patterns)),
            _ => add(&Patterns::new(&[])),
        }
        all
    }
}
