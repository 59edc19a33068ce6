//! One caller under one policy, for handlers and operators.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use tower_quota_core::{BillingDate, Day, KeyHash, KeyPart};

use super::label::Label;
use super::request::{OwnedHead, Value};
use super::select::Facts;
use super::selection::KeyParts;
use super::selector::Selector;
use super::skip::{Fault, Skip};
use crate::config::{Allowance, Key, Policy, Source, as_read};
use crate::extension::Identity;

const LIFETIME_BY_ADDRESS: &str = "a lifetime is counted for good, and a caller could start a new one from each \
    address; leave the address out of the key";

/// Whose quota is meant: a value for each part of the policy's key but `global`, in order.
///
/// Text and addresses convert to it. `Caller::default()` has no part, as a `global` key needs.
///
/// So does an [`&Identity`](Identity). It gives each identity in the key its value, and brings its plan, its own limit
/// and its billing day. Add the address with [`and`](Self::and) if a key may need it. For a `manual` key, it stands for
/// its one value besides `plan`.
///
/// So do a [`ClientAddress`](crate::ClientAddress) and a [`&SocketPermit`](crate::SocketPermit). Under a `manual` key, a
/// socket stands for its request's `Identity` or, with none, for its address.
#[derive(Clone, Default)]
#[must_use]
pub struct Caller {
    pub(super) parts: SmallVec<[Part; 2]>,
    /// What gives the plan, the limit and the dates that are not set here.
    pub(super) terms: Option<Arc<Identity>>,
    /// It stands for a request that the policy is not for.
    pub(super) is_exempt: bool,
    pub(super) plan: Option<String>,
    pub(super) limit: Option<Allowance>,
    cost: Option<u64>,
    pub(crate) is_final: bool,
    pub(super) billing_date: Option<BillingDate>,
}

#[derive(Clone)]
pub(super) enum Part {
    Text(String),
    Address(IpAddr),
    /// The whole key, which support has found by a fingerprint.
    Known(Box<(KeyHash, Label)>),
    // These two stand for values that depend on the policy, and `Matcher::resolve` replaces them.
    Identity(Arc<Identity>),
    Request(Arc<OwnedHead>),
    /// As it was read from a request.
    Read(KeyPart<'static>),
    /// Why there is no key.
    Skip(Box<Skip>),
}

impl Caller {
    /// Adds the next part of a compound key.
    pub fn and(mut self, next: impl Into<Self>) -> Self {
        let next = next.into();
        self.parts.extend(next.parts);
        Self { terms: self.terms.or(next.terms), ..self }
    }

    /// Takes the plan, the own limit and the billing day from `identity`, and nothing for the key.
    pub fn terms_of(self, identity: &Identity) -> Self {
        Self { terms: Some(Arc::new(identity.clone())), ..self }
    }

    /// The plan that selects the limit; none by default. One that the policy does not list, such as
    /// `""`, selects the policy's own.
    pub fn plan(self, plan: impl Into<String>) -> Self {
        Self { plan: Some(plan.into()), ..self }
    }

    /// The caller's own limit, as in [`Identity::with_limit`](crate::Identity::with_limit).
    pub fn limit(self, limit: impl Into<Allowance>) -> Self {
        Self { limit: Some(limit.into()), ..self }
    }

    /// What to spend; the policy's `cost` by default.
    pub fn cost(self, cost: u64) -> Self {
        Self { cost: Some(cost), ..self }
    }

    /// Says that the permit will not be refunded or settled at another price. If every caller of a check does, the store
    /// is asked once and not twice, and a block starts without waiting for the permit.
    pub fn final_price(self) -> Self {
        Self { is_final: true, ..self }
    }

    /// The day on which the caller's months begin, as in [`Identity::with_billing_day`](crate::Identity::with_billing_day).
    pub fn billing_day(self, day: u8) -> Self {
        Self {
            billing_date: Some(BillingDate { day, ..self.billing_date.unwrap_or_default() }),
            ..self
        }
    }

    /// The date from which the caller's months, quarters and years count, as in
    /// [`Identity::with_start_date`](crate::Identity::with_start_date).
    pub fn start_date(self, date: Day) -> Self {
        Self { billing_date: Some(date.into()), ..self }
    }

    /// Takes each part whose text is an IP address for the address of a caller who had no identity.
    pub fn anonymous(mut self) -> Self {
        for part in &mut self.parts {
            if let Part::Text(text) = part
                && let Ok(address) = text.parse()
            {
                *part = Part::Address(address);
            }
        }
        self
    }

    pub(crate) fn with_key(key: KeyHash, label: Label) -> Self {
        Self::of(Part::Known(Box::new((key, label))))
    }

    pub(crate) fn of_request(request: Arc<OwnedHead>) -> Self {
        Self::of(Part::Request(request))
    }

    pub(crate) fn is_exempt(&self) -> bool {
        self.is_exempt
    }

    pub(crate) fn known(&self) -> Option<(KeyHash, &Label)> {
        if let [Part::Known(known)] = &self.parts[..] { Some((known.0, &known.1)) } else { None }
    }

    /// Each part's text, under its name in `names` or, for an address, under `ip`.
    pub(crate) fn named_texts(&self, names: impl Iterator<Item = String>) -> Vec<(String, String)> {
        let named = |(part, name): (&Part, String)| match part {
            Part::Text(text) => vec![(name, text.clone())],
            Part::Read(KeyPart::Value(value)) => {
                vec![(name, String::from_utf8_lossy(value).into_owned())]
            }
            Part::Address(address) | Part::Read(KeyPart::Address(address)) => {
                vec![(Key::Ip.name().to_owned(), address.to_string())]
            }
            Part::Known(known) => known.1.0.clone(),
            Part::Identity(_) | Part::Request(_) | Part::Skip(_) => Vec::new(),
        };
        self.parts.iter().zip(names).flat_map(named).collect()
    }

    pub(crate) fn has_allowance(&self) -> bool {
        self.plan.is_some() || self.limit.is_some()
    }

    pub(crate) fn has_own_limit(&self) -> bool {
        self.limit.is_some()
    }

    pub(crate) fn own_allowance(&self) -> Option<Allowance> {
        self.limit
    }

    pub(crate) fn has_plan_of(&self, policy: &Policy) -> bool {
        self.plan.as_ref().is_some_and(|plan| policy.allowance_of_plan(plan).is_some())
    }

    fn of(part: Part) -> Self {
        Self { parts: smallvec![part], ..Self::default() }
    }
}

impl Facts for Caller {
    const SERVES_EVERY_POLICY: bool = false;

    fn applies(&self, _: &Selector) -> Result<(), Skip> {
        if self.is_exempt { Err(Skip::Exempt) } else { Ok(()) }
    }

    fn key<'a>(&'a self, selector: &'a Selector, key: &mut KeyParts<'a>) -> Result<(), Skip> {
        if let [Part::Skip(skip)] = &self.parts[..] {
            return Err(Skip::clone(skip));
        }
        let all = &selector.policy.definition.key;
        let mut names = all.iter().enumerate().filter(|(_, name)| !matches!(name, Key::Global));
        // A `manual` key has as many parts as the caller.
        let is_manual = matches!(all[..], [Key::Manual]);
        if !is_manual && names.clone().count() != self.parts.len() {
            return Err(Fault::WrongCaller.into());
        }
        for part in &self.parts {
            let (index, name) = names.next().unwrap_or((0, &Key::Manual));
            key.push(match part {
                Part::Address(_)
                    if *name == Key::Manual && selector.policy.definition.gives_lifetimes() =>
                {
                    return Err(Fault::NoLifetime(LIFETIME_BY_ADDRESS.to_owned()).into());
                }
                Part::Address(address) => KeyPart::Address(selector.prefixes.key(*address)),
                Part::Read(part) => part.clone(),
                Part::Known(_) | Part::Identity(_) | Part::Request(_) | Part::Skip(_) => {
                    return Err(Fault::WrongCaller.into());
                }
                Part::Text(text) if *name == Key::Ip && text.parse::<IpAddr>().is_err() => {
                    return Err(Fault::WrongCaller.into());
                }
                Part::Text(text) if *name == Key::Manual => text.as_str().into(),
                Part::Text(text) => selector.key_part(index, text),
            });
        }
        Ok(())
    }

    fn has_own_terms(&self) -> bool {
        self.limit.is_some() || self.cost.is_some() || self.billing_date.is_some()
    }

    fn is_identified(&self) -> bool {
        true
    }

    fn own_limit(&self, _: &Selector) -> Option<Allowance> {
        self.limit
    }

    fn billing_date(&self) -> Option<BillingDate> {
        self.billing_date
    }

    fn plan(&self, _: &Selector, source: &Source) -> Result<Option<Value<'_>>, Fault> {
        Ok(self.plan.as_ref().map(|plan| as_read(plan, Some(source)).into()))
    }

    fn cost(&self, selector: &Selector) -> Result<u64, Fault> {
        Ok(self.cost.unwrap_or(selector.policy.definition.effective_cost()))
    }
}

impl From<String> for Caller {
    fn from(text: String) -> Self {
        Self::of(Part::Text(text))
    }
}

impl From<&str> for Caller {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&String> for Caller {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

/// Also the caller without an identity whom `missing = "ip"` keys by address.
impl From<IpAddr> for Caller {
    fn from(address: IpAddr) -> Self {
        Self::of(Part::Address(address))
    }
}

impl From<&Identity> for Caller {
    fn from(identity: &Identity) -> Self {
        identity.clone().into()
    }
}

impl From<Identity> for Caller {
    fn from(identity: Identity) -> Self {
        let identity = Arc::new(identity);
        Self { terms: Some(Arc::clone(&identity)), ..Self::of(Part::Identity(identity)) }
    }
}

/// Hides the parts, which may be credentials.
impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller")
            .field("plan", &self.plan)
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}
