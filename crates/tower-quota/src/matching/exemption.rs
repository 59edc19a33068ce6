//! Whether a request meets an `[[exempt]]`. Wherever there is doubt, it does not.

use std::convert::Infallible;
use std::net::IpAddr;

use super::conditions::{Subject, Test, Tests};
use super::request::{Routing, View};
use crate::config::{Exemption, Settings};
use crate::syntax::address::is_within;
use crate::syntax::pattern::{Patterns, has_rest};

/// An exemption, prepared for requests. One with both kinds of `paths` becomes two.
pub(super) struct ActiveExemption {
    pub(super) definition: Exemption,
    /// Its paths end in a suffix, which a caller can add to many a path that is no file's. So it lifts no ban
    /// everywhere, and [not every policy](Exemption::suffix_lifts).
    pub(super) is_by_suffix: bool,
    patterns: Patterns,
    tests: Tests,
}

impl ActiveExemption {
    pub(super) fn all_of(settings: &Settings) -> Vec<Self> {
        let mut all = Vec::new();
        for whole in &settings.exemptions {
            for is_by_suffix in [false, true] {
                let mut definition = whole.clone();
                definition.paths.retain(|path| Exemption::is_by_suffix(path) == is_by_suffix);
                if !definition.paths.is_empty() || whole.paths.is_empty() && !is_by_suffix {
                    let (patterns, tests) =
                        (Patterns::new(&definition.paths), Tests::new(&whole.when, settings));
                    all.push(Self { definition, is_by_suffix, patterns, tests });
                }
            }
        }
        all
    }

    pub(super) fn covers(&self, request: &View<'_>) -> bool {
        let Exemption { methods, ips, .. } = &self.definition;
        let passes = |test: &Test| Ok::<_, Infallible>(self.passes(test, request));
        request.method_in(methods)
            && (self.patterns.is_empty() || self.covers_path(request))
            && (ips.is_empty()
                || named_client(request)
                    .is_some_and(|client| ips.iter().any(|range| range.contains(&client))))
            && self.tests.failure(passes) == Ok(None)
    }

    fn covers_path(&self, request: &View<'_>) -> bool {
        let path = request.path();
        // Under a route such as `/users/{id}`, the suffix is only part of a parameter.
        let is_a_file = || match request.routing() {
            Routing::Matched(route) => has_rest(route) || self.patterns.cover(route),
            Routing::Fallback | Routing::NoRouter => true,
        };
        self.patterns.cover(path.sent)
            && path.is_normal()
            && (!self.is_by_suffix || !path.may_end_early() && is_a_file())
    }

    fn passes(&self, test: &Test, request: &View<'_>) -> bool {
        match &test.subject {
            // An IPv4 address inside an IPv6 one can keep a caller from being exempt, but cannot make it so.
            Subject::Address(ranges) => {
                named_client(request).is_some_and(|client| match test.is_negated {
                    true => !is_within(client, ranges),
                    false => ranges.iter().any(|range| range.contains(&client)),
                })
            }
            Subject::Identity { name, source, wanted } => {
                let mut is_met = false;
                wanted.try_on(request, name, source, &self.patterns, |this| is_met |= this);
                is_met != test.is_negated
            }
        }
    }
}

/// Not a proxy's own address, where that stands in for a client which it has not named.
fn named_client(request: &View<'_>) -> Option<IpAddr> {
    request.client().filter(|client| !client.is_proxy).map(|client| client.address())
}
