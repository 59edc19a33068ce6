//! A [`Caller`] that was made of an `Identity` or of a request has other values under each policy.

use std::borrow::Cow;
use std::net::IpAddr;

use smallvec::{SmallVec, smallvec};
use tower_quota_core::KeyPart;

use super::Matcher;
use super::caller::{Caller, Part};
use super::facts::RequestFacts;
use super::request::{Head, View};
use super::select::Facts;
use super::selection::KeyParts;
use super::selector::Selector;
use super::skip::{Fault, Skip};
use crate::config::{Key, Missing, PLAN};
use crate::extension::Identity;
use crate::policies::ActivePolicy;

type Parts = SmallVec<[Part; 2]>;

impl Matcher {
    /// The caller with a plain value for each part of the policy's key, and with the terms that it has under it.
    #[inline]
    pub(crate) fn resolve<'a>(&self, caller: &'a Caller, policy: &ActivePolicy) -> Cow<'a, Caller> {
        let is_plain =
            caller.terms.is_none() && !matches!(caller.parts.first(), Some(Part::Request(_)));
        if is_plain {
            Cow::Borrowed(caller)
        } else {
            Cow::Owned(self.resolve_copy(caller.clone(), policy))
        }
    }

    fn resolve_copy(&self, mut caller: Caller, policy: &ActivePolicy) -> Caller {
        let (selector, given) = (&self.selectors[policy.index], std::mem::take(&mut caller.parts));
        if let Some(identity) = caller.terms.take() {
            self.warn_of_unknown_policies(&identity);
            take_terms(&mut caller, &identity, policy);
        }
        let parts = match &given[..] {
            [Part::Request(request), more @ ..] => {
                let own = self.read_request(&request.head(), selector, &mut caller);
                own.map(|own| own.into_iter().chain(more.iter().cloned()).collect())
            }
            parts => by_name(parts, policy),
        };
        caller.parts = parts.unwrap_or_else(|skip| smallvec![Part::Skip(Box::new(skip))]);
        caller
    }

    fn read_request(
        &self,
        head: &Head<'_>,
        selector: &Selector,
        caller: &mut Caller,
    ) -> Result<Parts, Skip> {
        let view = View::new(head, &self.finder);
        let facts = RequestFacts::new(self, &view);
        if let (None, Some(source)) = (&caller.plan, &selector.plan_source) {
            caller.plan = facts
                .plan(selector, source)?
                .map(|plan| String::from_utf8_lossy(&plan).into_owned());
        }
        if let Some(identity) = view.identity {
            take_terms(caller, identity, &selector.policy);
        }
        let exempts_caller = |&index: &usize| {
            let exemption = &self.exemptions[index].definition;
            exemption.paths.is_empty() && exemption.methods.is_empty() && facts.is_exempt_by(index)
        };
        caller.is_exempt = selector.exemptions.iter().any(exempts_caller)
            || facts.failed_condition(selector)?.is_some();
        let mut key = KeyParts::new();
        match (selector.policy.definition.key == [Key::Manual], view.identity) {
            (true, Some(identity)) => return Ok(smallvec![only_value(identity)?]),
            (true, None) => return Ok(smallvec![Part::Address(self.client_address(head)?)]),
            (false, _) => facts.key(selector, &mut key)?,
        }
        // One check takes one key of a policy, and the app may have read any of the cookies.
        if facts.readings.are_several() {
            return Err(Fault::IdentityAmbiguous("cookie of one name".to_owned()).into());
        }
        Ok(key.into_iter().map(KeyPart::into_owned).map(Part::Read).collect())
    }
}

/// What the app has set on the caller itself stays.
fn take_terms(caller: &mut Caller, identity: &Identity, policy: &ActivePolicy) {
    // With no plan at all, support would go by the last one that it has noted.
    caller.plan.get_or_insert_with(|| identity.get(PLAN).unwrap_or_default().to_owned());
    caller.limit = caller.limit.or(identity.limit(policy.name()));
    caller.billing_date = caller.billing_date.or(identity.billing_date);
}

fn only_value(identity: &Identity) -> Result<Part, Fault> {
    identity.only_value().map(|value| Part::Text(value.to_owned())).ok_or(Fault::WrongCaller)
}

/// An identity gives the parts that it has by name, an address stands for `ip`, and texts fill the rest in order.
fn by_name(given: &[Part], policy: &ActivePolicy) -> Result<Parts, Skip> {
    let identity = given
        .iter()
        .find_map(|part| if let Part::Identity(identity) = part { Some(identity) } else { None });
    let Some(identity) = identity.filter(|_| policy.definition.key != [Key::Manual]) else {
        let plain = |part: &Part| {
            if let Part::Identity(identity) = part {
                only_value(identity)
            } else {
                Ok(part.clone())
            }
        };
        // Beside an identity, an address is there only for the keys that need one.
        let own =
            given.iter().filter(|part| identity.is_none() || !matches!(part, Part::Address(_)));
        return Ok(own.map(plain).collect::<Result<_, _>>()?);
    };
    let address: Option<IpAddr> = given
        .iter()
        .find_map(|part| if let Part::Address(address) = part { Some(*address) } else { None });
    let mut texts = given.iter().filter(|part| matches!(part, Part::Text(_))).cloned();
    let mut parts = Parts::new();
    for name in policy.definition.key.iter().filter(|name| **name != Key::Global) {
        let own = identity.get(name.name()).filter(|value| !value.is_empty());
        parts.push(match (name, own, address) {
            (Key::Identity(_), Some(value), _) => Part::Text(value.to_owned()),
            (Key::Ip, _, Some(address)) => Part::Address(address),
            (Key::Identity(name), None, _) => match (texts.next(), policy.definition.missing) {
                (Some(text), _) => text,
                (None, Some(Missing::Ip)) => Part::Address(address.ok_or(Fault::WrongCaller)?),
                (None, Some(Missing::Skip)) => return Err(Skip::Missing),
                (None, Some(Missing::Reject)) => {
                    return Err(Fault::IdentityMissing(name.clone()).into());
                }
                (None, None) => return Err(Fault::NoIdentity(name.clone()).into()),
            },
            _ => texts.next().ok_or(Fault::WrongCaller)?,
        });
    }
    match texts.next() {
        Some(_) => Err(Fault::WrongCaller.into()),
        None => Ok(parts),
    }
}
