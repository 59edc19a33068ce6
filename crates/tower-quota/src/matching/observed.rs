//! Working out a request's key again, for an [`Observer`](crate::Observer) that asks who the caller was.

use std::net::IpAddr;

use tower_quota_core::{KeyHash, KeyPart};

use super::Matcher;
use super::caller::Caller;
use super::facts::RequestFacts;
use super::label::{Label, long_fingerprint, part_names};
use super::request::{Head, View};
use super::select::Facts;
use super::selection::KeyParts;
use super::selector::Selector;
use crate::config::Key;
use crate::policies::{ActivePolicy, NameHash};
use crate::syntax::word;

/// A caller as an [`Observation`](crate::Observation) shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ObservedCaller {
    /// For display. An address in place of an identity is named `ip`.
    pub label: Label,
    /// What [`Limiter::find_caller`](crate::Limiter::find_caller) takes for exactly this caller, with no lookup.
    pub values: Vec<String>,
}

/// Where the keys of a decision can be found.
pub(crate) enum KeySource<'a> {
    Request(&'a Head<'a>),
    Checks(&'a [(&'a str, Caller)]),
    Kept(&'a CopiedKeys),
}

/// For a decision that outlasts the access to its request. Names outlast a reload, as indices would not.
pub(crate) struct CopiedKeys {
    keys: Vec<(NameHash, KeyParts<'static>)>,
    address: Option<IpAddr>,
}

impl Matcher {
    pub(crate) fn keep_keys(&self, head: &Head<'_>) -> CopiedKeys {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        let applying = self.selectors.iter().filter(|selector| facts.applies(selector).is_ok());
        let keys = applying
            .filter_map(|selector| Some((selector.policy.name_hash, key(&facts, selector)?)));
        CopiedKeys { keys: keys.collect(), address: view.client().map(|client| client.address()) }
    }

    /// With no policy, the key is the client's address.
    fn key_from(
        &self,
        source: &KeySource<'_>,
        policy: Option<&ActivePolicy>,
    ) -> Option<KeyParts<'static>> {
        let of_address = |address| KeyParts::from_iter([KeyPart::Address(address)]);
        match (source, policy.map(|policy| &self.selectors[policy.index])) {
            (KeySource::Request(head), selector) => {
                let view = View::new(head, &self.finder);
                match selector {
                    Some(selector) => key(&RequestFacts::new(self, &view), selector),
                    None => view.client().map(|client| of_address(client.address())),
                }
            }
            (KeySource::Checks(checks), selector) => {
                let selector = selector?;
                let is_own = |name: &str| name.eq_ignore_ascii_case(selector.policy.name());
                let (_, caller) = checks.iter().find(|(name, _)| is_own(name))?;
                key(&*self.resolve(caller, &selector.policy), selector)
            }
            (KeySource::Kept(kept), Some(selector)) => {
                let own = kept.keys.iter().find(|(name, _)| *name == selector.policy.name_hash);
                own.map(|(_, key)| key.clone())
            }
            (KeySource::Kept(kept), None) => kept.address.map(of_address),
        }
    }

    pub(crate) fn observed_key(
        &self,
        source: &KeySource<'_>,
        policy: Option<&ActivePolicy>,
    ) -> Option<KeyHash> {
        Some(self.counters.hash(&self.key_from(source, policy)?))
    }

    pub(crate) fn observed_caller(
        &self,
        source: &KeySource<'_>,
        policy: Option<&ActivePolicy>,
        is_shown: &dyn Fn(&str) -> bool,
    ) -> Option<ObservedCaller> {
        let key = self.key_from(source, policy)?;
        let names: Vec<_> = match policy {
            Some(policy) => part_names(policy).take(key.len()).collect(),
            None => vec![Key::Ip.name().to_owned()],
        };
        let (mut label, mut values) = (Vec::new(), Vec::new());
        for (name, part) in names.into_iter().zip(&key) {
            let fingerprint = || long_fingerprint(part, &key, &*self.counters);
            let (name, text, value) = match (part, policy) {
                (KeyPart::Address(address), _) if !name.starts_with(Key::Manual.name()) => {
                    let text = policy
                        .map_or(address.to_string(), |policy| Label::address(policy, *address));
                    (Key::Ip.name().to_owned(), text, None)
                }
                (KeyPart::Address(address), _) => (name, address.to_string(), Some(fingerprint())),
                (KeyPart::Value(bytes), Some(policy))
                    if is_shown(&name) || is_labelled(policy, &name) =>
                {
                    match str::from_utf8(bytes).ok().filter(|text| Label::shows_as_it_is(text)) {
                        Some(text) if self.reads_back(policy, &name, text, part) => {
                            (name, text.to_owned(), None)
                        }
                        Some(text) => (name, text.to_owned(), Some(fingerprint())),
                        None => {
                            (name, Label::beginning(bytes) + &fingerprint(), Some(fingerprint()))
                        }
                    }
                }
                (KeyPart::Value(_), _) => (name, fingerprint(), None),
            };
            let value = format!("{name}={}", value.as_ref().unwrap_or(&text));
            // One address can stand for several parts.
            if !values.contains(&value) {
                values.push(value);
                label.push((name, text));
            }
        }
        Some(ObservedCaller { label: Label(label), values })
    }

    pub(crate) fn observed_value(&self, name: &str, fingerprint: u64) -> ObservedCaller {
        let declared = self.identities.iter().find(|(known, _)| word::same(known, name));
        let (name, text) =
            (declared.map_or(name, |(name, _)| name), format!("#{fingerprint:016x}"));
        ObservedCaller {
            values: vec![format!("{name}={text}")],
            label: Label(vec![(name.to_owned(), text)]),
        }
    }

    /// Whether a person who types `text` names `part`. A value from a path or a query is decoded once more.
    fn reads_back(
        &self,
        policy: &ActivePolicy,
        name: &str,
        text: &str,
        part: &KeyPart<'_>,
    ) -> bool {
        let index = policy.definition.key.iter().position(|own| own.name() == name);
        !text.is_empty()
            && index.is_none_or(|index| self.selectors[policy.index].key_part(index, text) == *part)
    }
}

fn key(facts: &impl Facts, selector: &Selector) -> Option<KeyParts<'static>> {
    let mut key = KeyParts::new();
    facts.key(selector, &mut key).ok()?;
    Some(key.into_iter().map(KeyPart::into_owned).collect())
}

fn is_labelled(policy: &ActivePolicy, name: &str) -> bool {
    let name = if policy.definition.key == [Key::Manual] { Key::Manual.name() } else { name };
    policy.labels(name)
}
