//! What the verifier of tokens needs of a request.

use std::net::IpAddr;

use super::Matcher;
use super::facts::RequestFacts;
use super::request::{Head, View};
use super::select::{Facts, Unmatched};
use super::selector::Selector;
use super::skip::{Fault, Skip};
use crate::config::Source;
use crate::syntax::address::Prefixes;
use crate::syntax::word;

impl Matcher {
    /// The client's address, cut to what makes one caller. `None` if only its proxy is known.
    pub(crate) fn sender(&self, head: &Head<'_>, ipv6_prefix: u8) -> Option<IpAddr> {
        let client = View::new(head, &self.finder).client().filter(|client| !client.is_proxy)?;
        Some(Prefixes { v4: 32, v6: ipv6_prefix }.key(client.address()))
    }

    /// The fault of the first policy that cannot decide the request without its claims, which are in doubt.
    /// `fault` is given the name of the identity.
    #[cold]
    pub(crate) fn needs_claims(
        &self,
        head: &Head<'_>,
        fault: impl Fn(&str) -> Fault,
    ) -> Option<Unmatched> {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let is_claim = |name: &&str| {
            self.identities
                .iter()
                .any(|(known, source)| word::same(known, name) && matches!(source, Source::Jwt(_)))
        };
        let may_apply = |selector: &&Selector| {
            selector.policy.forbids
                && !matches!(facts.applies(selector), Err(Skip::Path | Skip::Method | Skip::Exempt))
        };
        self.selectors.iter().filter(may_apply).find_map(|selector| {
            let name = selector.policy.definition.names().find(is_claim)?;
            Some(Box::new((selector.policy.index, fault(name))))
        })
    }
}
