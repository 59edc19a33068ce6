//! One caller under one policy, for handlers and operators.

use std::fmt;
use std::net::IpAddr;

use smallvec::{SmallVec, smallvec};
use tower_quota_core::{BillingDate, Day, KeyHash, KeyPart};

use super::label::Label;
use super::request::Value;
use super::select::Facts;
use super::selection::KeyParts;
use super::selector::Selector;
use super::skip::{Fault, Skip};
use crate::config::{Allowance, Key, Policy, Source, as_read};

/// Whose quota is meant: a value for each part of the policy's key but `global`, in order.
///
/// Text and addresses convert to it. `Caller::default()` has no part, as a `global` key needs.
#[derive(Clone, Default)]
#[must_use]
pub struct Caller {
    parts: SmallVec<[Part; 2]>,
    plan: Option<String>,
    limit: Option<Allowance>,
    cost: Option<u64>,
    billing_date: Option<BillingDate>,
}

#[derive(Clone)]
enum Part {
    Text(String),
    Address(IpAddr),
    /// The whole key, which support has found by a fingerprint.
    Known(Box<(KeyHash, Label)>),
}

impl Caller {
    /// Adds the next part of a compound key.
    pub fn and(mut self, next: impl Into<Self>) -> Self {
        self.parts.extend(next.into().parts);
        self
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

    pub(crate) fn known(&self) -> Option<(KeyHash, &Label)> {
        if let [Part::Known(known)] = &self.parts[..] { Some((known.0, &known.1)) } else { None }
    }

    /// Each part's text, under its name in `names` or, for an address, under `ip`.
    pub(crate) fn named_texts(&self, names: impl Iterator<Item = String>) -> Vec<(String, String)> {
        let named = |(part, name): (&Part, String)| match part {
            Part::Text(text) => vec![(name, text.clone())],
            Part::Address(address) => vec![(Key::Ip.name().to_owned(), address.to_string())],
            Part::Known(known) => known.1.0.clone(),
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
    fn applies(&self, _: &Selector) -> Result<(), Skip> {
        Ok(())
    }

    fn key<'a>(&'a self, selector: &'a Selector, key: &mut KeyParts<'a>) -> Result<(), Skip> {
        let names = selector.policy.definition.key.iter().enumerate();
        let mut names: SmallVec<[_; 2]> = names.filter(|(_, name)| **name != Key::Global).collect();
        if selector.policy.definition.key == [Key::Manual] {
            names = smallvec![names[0]; self.parts.len()];
        }
        if names.len() != self.parts.len() {
            return Err(Fault::WrongCaller.into());
        }
        for ((index, name), part) in names.into_iter().zip(&self.parts) {
            key.push(match part {
                Part::Address(address) => KeyPart::Address(selector.prefixes.key(*address)),
                Part::Known(_) => return Err(Fault::WrongCaller.into()),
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

/// Hides the parts, which may be credentials.
impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller")
            .field("plan", &self.plan)
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}
