//! Whether the [`Caller`] of a check is banned everywhere.

use std::net::{IpAddr, SocketAddr};

use tower_quota_core::KeyPart;

use super::Matcher;
use super::blocklist::{Banned, Blocklist};
use super::caller::{Caller, Part};
use super::request::{ClientFinder, Head, View};
use crate::config::{ClientIp, Exemption, Key, PLAN, as_read};
use crate::extension::Identity;
use crate::policies::ActivePolicy;
use crate::syntax::spelling::any_case;
use crate::syntax::word;

impl Matcher {
    /// The first that is on the list of the caller's address, its plan, the identities in the key of `policy`, and
    /// the values of its `Identity`. `None` if the caller is exempt from all policies.
    pub(crate) fn banned_caller(
        &self,
        caller: &Caller,
        policy: &ActivePolicy,
        list: &Blocklist,
    ) -> Option<Banned> {
        if let Some(Part::Request(request)) = caller.parts.first() {
            return self.banned(&request.head(), list);
        }
        let (resolved, identity) = (self.resolve(caller, policy), caller.terms.as_deref());
        let key = policy.definition.key.iter().filter(|name| **name != Key::Global);
        let mut values: Vec<_> = resolved.plan.iter().map(|plan| (PLAN, &**plan)).collect();
        let mut address = caller.parts.iter().find_map(|part| match part {
            Part::Address(address) => Some(*address),
            _ => None,
        });
        for (name, part) in key.zip(&resolved.parts) {
            match (name, part) {
                (Key::Ip, Part::Text(text)) => address = text.parse().ok(),
                (Key::Identity(_), Part::Text(text)) => values.push((name.name(), text)),
                _ => {}
            }
        }
        let names = || self.identities.iter().map(|(name, _)| &**name);
        values.extend(names().filter_map(|name| Some((name, identity?.get(name)?))));

        let by_value = |&(name, text): &(&str, &str)| {
            let declared = self.identities.iter().find(|(known, _)| word::same(known, name));
            let read = as_read(text, declared.map(|(_, source)| source));
            let read =
                if word::same(name, PLAN) { any_case(&read) } else { read.as_slice().into() };
            let value =
                Banned::Value(word::canonical(name), self.fingerprint(KeyPart::Value(read)));
            list.has(&value).then_some(value)
        };
        let is_banned = |&address: &IpAddr| {
            // An address has a fingerprint as `ip`, and also where it stands in for an identity.
            let is_absent = |name: &&str| !values.iter().any(|(own, _)| word::same(own, name));
            let has_fingerprint = |name: &str| {
                let mut own = self.fingerprints_of(name, address);
                own.any(|one| list.has(&Banned::Value(word::canonical(name), one)))
            };
            list.has(&Banned::Range(address.into()))
                || names().filter(is_absent).chain([Key::Ip.name()]).any(has_fingerprint)
        };
        let found = match address.filter(is_banned) {
            Some(address) => Banned::Range(address.into()),
            None => values.iter().find_map(by_value)?,
        };
        (!self.exempts_caller(address, identity)).then_some(found)
    }

    /// Whether an exemption from all policies holds for every request that has this address and this identity.
    fn exempts_caller(&self, address: Option<IpAddr>, identity: Option<&Identity>) -> bool {
        let mut bare = http::Request::new(());
        if let Some(address) = address {
            bare.extensions_mut().insert(SocketAddr::new(address, 0));
        }
        if let Some(identity) = identity {
            bare.extensions_mut().insert(identity.clone());
        }
        let (head, direct) = (Head::of(&bare), ClientFinder::new(&ClientIp::default()));
        self.exemptions.iter().any(|exemption| {
            let Exemption { paths, methods, policies, when, .. } = &exemption.definition;
            paths.is_empty()
                && methods.is_empty()
                && policies.is_empty()
                // What the caller does not name is unknown, not absent.
                && when.conditions().all(|(_, condition)| !condition.holds_if_absent())
                && exemption.covers(&View::new(&head, &direct))
        })
    }
}
