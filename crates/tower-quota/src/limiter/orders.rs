//! Support's orders: how grants, overrides and bans are kept, and what they do to a charge.
//!
//! An order's id is its policy (8 bytes), its key (16), its kind (1) and, so that grants add up, a
//! number (8). Its value is JSON.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tower_quota_core::{Algorithm, Charge, MAX_COUNT, Micros, ORDERS, Period, Record, StoreError};

use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::label::Label;
use super::refusal::Forbidden;
use super::skip::Skip;
use crate::policy::Allowance;

const NEVER: Micros = Micros(1 << 62);
/// Where an id has the order's kind, after the policy and the key.
pub(super) const KIND: usize = 24;

/// A grant, an override or a ban.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Order {
    /// The policy's name.
    pub policy: String,
    /// Whom it is for.
    pub caller: Label,
    /// What it does.
    pub kind: OrderKind,
    /// When it was given.
    pub since: SystemTime,
    /// When it ends, unless it lasts until it is lifted.
    pub until: Option<SystemTime>,
    /// The length of the period that a grant was given for, or zero for a month or another kind of order.
    pub(super) period: Micros,
}

/// What an [`Order`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OrderKind {
    /// This many extra units.
    Grant(u64),
    /// This allowance, in place of any other.
    Override(Allowance),
    /// Every request is refused with 403.
    Ban,
}

impl OrderKind {
    pub(super) fn tag(self) -> u8 {
        match self {
            Self::Grant(_) => b'g',
            Self::Override(_) => b'o',
            Self::Ban => b'b',
        }
    }
}

impl Order {
    /// The store may drop the record once the order has been over for `lingers`.
    pub(super) fn to_record(&self, id: Vec<u8>, lingers: Micros) -> Record {
        let until = self.until.map(utc);
        let mut value = json!({ "caller": self.caller.to_json(), "since": utc(self.since).0, "until": until.map(|until| until.0) });
        match self.kind {
            OrderKind::Grant(amount) => {
                (value["grant"], value["period"]) = (amount.into(), self.period.0.into())
            }
            OrderKind::Override(allowance) => value["override"] = allowance_to_json(allowance),
            OrderKind::Ban => value["ban"] = true.into(),
        }
        Record {
            id,
            value: value.to_string().into(),
            expires: until.map_or(NEVER, |until| until + lingers).min(NEVER),
        }
    }

    /// `None` for the note of a revocation, or a kind that a later release has written.
    pub(super) fn from_record(policy: &ActivePolicy, record: &Record) -> Option<Self> {
        let value: Value = serde_json::from_slice(&record.value).ok()?;
        let time = |name: &str| value[name].as_u64().map(|micros| system_time(Micros(micros)));
        let kind = (value["grant"].as_u64().map(OrderKind::Grant))
            .or_else(|| allowance_from_json(&value["override"]).map(OrderKind::Override))
            .or_else(|| value.get("ban").map(|_| OrderKind::Ban))?;
        let (policy, caller) = (policy.name().to_owned(), Label::from_json(&value["caller"])?);
        let period = Micros(value["period"].as_u64().unwrap_or(0));
        Some(Self { policy, caller, kind, since: time("since")?, until: time("until"), period })
    }

    pub(super) fn is_over(&self, now: Micros) -> bool {
        self.until.is_some_and(|until| utc(until) <= now)
    }
}

/// What a caller's orders come to.
pub(super) struct OrderEffect {
    /// Its allowance, less grants.
    pub(super) allowance: Allowance,
    /// The charge to make, or none for a caller who is neither limited nor counted.
    pub(super) charged: Result<Option<Charge>, Forbidden>,
    pub(super) in_force: Vec<Order>,
}

impl ActivePolicies {
    /// How the ids of a caller's orders begin.
    pub(super) fn order_prefix(&self, charge: &Charge) -> [u8; KIND] {
        let mut prefix = [0; KIND];
        prefix[..8].copy_from_slice(&self.policies[charge.policy].id.to_be_bytes());
        prefix[8..].copy_from_slice(&charge.key.to_bytes());
        prefix
    }

    /// Whether any of `charges` has an order, or may have one that is yet to be loaded.
    pub(super) fn may_have_orders(&self, charges: &[Charge]) -> bool {
        self.orders.is_unknown()
            || charges.iter().any(|charge| self.orders.has(&self.order_prefix(charge)))
    }

    /// The caller's records in this process's copy, of orders that are over too.
    pub(super) fn orders_of(&self, charge: &Charge) -> Vec<(Record, Order)> {
        let records = if self.orders.is_empty() {
            Vec::new()
        } else {
            self.orders.read(&self.order_prefix(charge))
        };
        let with_order = |record| {
            Order::from_record(&self.policies[charge.policy], &record).map(|order| (record, order))
        };
        records.into_iter().filter_map(with_order).collect()
    }

    /// `allowance` is what the caller has without orders.
    pub(super) fn under_orders(&self, mut charge: Charge, mut allowance: Allowance) -> OrderEffect {
        let (policy, rule) = (&self.policies[charge.policy], &self.rules[charge.policy]);
        let mut in_force: Vec<_> =
            self.orders_of(&charge).into_iter().map(|(_, order)| order).collect();
        let now = if in_force.is_empty() { Micros::ZERO } else { self.lasting.clock.now().utc };
        in_force.retain(|order| !order.is_over(now));
        for order in &in_force {
            // A reload may have left the policy with limits of another kind.
            if let OrderKind::Override(new) = order.kind
                && new.limit().is_none_or(|limit| policy.own_limit(limit).is_ok())
            {
                (allowance, charge.limits_vary) = (new, true);
            }
        }
        let charged = match policy.charged_limit(allowance) {
            _ if in_force.iter().any(|order| order.kind == OrderKind::Ban) => {
                Err(Forbidden::Banned)
            }
            Err(Skip::Blocked) => Err(Forbidden::Blocked),
            Err(_) => Ok(None),
            Ok(limit) => {
                // An override to unlimited goes on counting in the caller's own period.
                let limit = if allowance == Allowance::Unlimited {
                    charge.limit.unlimited()
                } else {
                    limit
                };
                charge.limit = limit;
                let algorithm = rule.algorithm.for_limit(&limit);
                // After a move to a plan with a shorter period, a grant is not given anew in each. One for
                // this very period ends by its own `until`, which follows the stored window.
                let has_lapsed = |order: &Order| {
                    algorithm == Algorithm::FixedWindow
                        && limit.period() != Period::Month
                        && !(limit.period().is_dated() && limit.period().length() == order.period)
                        && utc(order.since) < rule.windows(&charge, now)[1]
                };
                in_force.retain(|order| {
                    !matches!(order.kind, OrderKind::Grant(_)) || !has_lapsed(order)
                });
                let granted = in_force.iter().map(granted).fold(0, u64::saturating_add);
                let raised = |units: u64| units.saturating_add(granted).min(MAX_COUNT);
                let limit = match algorithm {
                    _ if granted == 0 || limit.is_unlimited() || charge.is_slot() => Ok(limit),
                    // A higher count would refill faster too, and so give the units twice.
                    Algorithm::TokenBucket => limit.with_burst(raised(limit.burst())),
                    _ => limit.with_count(raised(limit.count())),
                };
                charge.limit = limit.unwrap_or(charge.limit);
                Ok(Some(charge))
            }
        };
        OrderEffect { allowance, charged, in_force }
    }

    pub(super) async fn delete_order(&self, record: Record) -> Result<(), StoreError> {
        self.lasting.records.put(ORDERS, Record { expires: Micros::ZERO, ..record }).await
    }
}

pub(super) fn granted(order: &Order) -> u64 {
    if let OrderKind::Grant(amount) = order.kind { amount } else { 0 }
}

pub(super) fn allowance_to_json(allowance: Allowance) -> Value {
    let burst =
        allowance.limit().filter(|limit| limit.burst() != limit.count()).map(|limit| limit.burst());
    json!({ "limit": allowance.to_string(), "burst": burst })
}

pub(super) fn allowance_from_json(json: &Value) -> Option<Allowance> {
    match (json["limit"].as_str()?.parse().ok()?, json["burst"].as_u64()) {
        (Allowance::Limited(limit), Some(burst)) => {
            limit.with_burst(burst).ok().map(Allowance::from)
        }
        (allowance, _) => Some(allowance),
    }
}

pub(super) fn system_time(utc: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from(utc.min(NEVER))
}

pub(super) fn utc(time: SystemTime) -> Micros {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().into()
}
