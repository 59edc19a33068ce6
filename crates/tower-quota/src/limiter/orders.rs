//! Support's orders: how grants, overrides and bans are kept.
//!
//! An order's id is its policy (8 bytes), its key (16), its kind (1) and, so that grants add up, a
//! number (8). Its value is JSON.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tower_quota_core::{Charge, Micros, Record, StoreError};

use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::label::Label;
use crate::policy::Allowance;

const NEVER: Micros = Micros(1 << 62);
/// Where an id has the order's kind, after the policy and the key.
const KIND: usize = 24;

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
    /// A time in UTC at which a grant's fixed window had yet to open, so that `until` may not be its end.
    pub(super) unopened: Option<Micros>,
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
                (value["grant"], value["period"]) = (amount.into(), self.period.0.into());
                value["unopened"] = self.unopened.map(|time| time.0).into();
            }
            OrderKind::Override(allowance) => value["override"] = allowance.to_json(),
            OrderKind::Ban => value["ban"] = true.into(),
        }
        Record {
            id,
            value: value.to_string().into(),
            expires: until.map_or(NEVER, |until| until + lingers).min(NEVER),
        }
    }

    /// `None` for a kind that another release has written.
    pub(super) fn from_record(policy: &ActivePolicy, record: &Record) -> Option<Self> {
        let value: Value = serde_json::from_slice(&record.value).ok()?;
        let time = |name: &str| value[name].as_u64().map(|micros| system_time(Micros(micros)));
        let kind = (value["grant"].as_u64().map(OrderKind::Grant))
            .or_else(|| Allowance::from_json(&value["override"]).map(OrderKind::Override))
            .or_else(|| value.get("ban").map(|_| OrderKind::Ban))?;
        let (policy, caller) = (policy.name().to_owned(), Label::from_json(&value["caller"])?);
        let period = Micros(value["period"].as_u64().unwrap_or(0));
        let unopened = value["unopened"].as_u64().map(Micros);
        Some(Self {
            policy,
            caller,
            kind,
            since: time("since")?,
            until: time("until"),
            period,
            unopened,
        })
    }

    pub(super) fn is_over(&self, now: Micros) -> bool {
        self.until.is_some_and(|until| utc(until) <= now)
    }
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

    /// The caller's orders in this process's copy, those that are over too.
    pub(super) fn orders_of(&self, charge: &Charge) -> Vec<Order> {
        if self.orders.is_empty() {
            return Vec::new();
        }
        let records = self.orders.read(&self.order_prefix(charge));
        records
            .iter()
            .filter_map(|record| Order::from_record(&self.policies[charge.policy], record))
            .collect()
    }

    /// After a reset, the caller's next window may have another end than the one that its grants were given in.
    pub(super) async fn free_grants_from_their_window(
        &self,
        charge: &Charge,
    ) -> Result<(), StoreError> {
        let (records, now) = (&self.lasting.records, self.lasting.clock.now().utc);
        for record in records.read(&self.order_prefix(charge)).await? {
            let order = Order::from_record(&self.policies[charge.policy], &record);
            if let Some(order) = order.filter(|order| {
                granted(order) > 0 && !order.is_over(now) && order.unopened.is_none()
            }) {
                let value = Order { unopened: Some(now), ..order }
                    .to_record(Vec::new(), Micros::ZERO)
                    .value;
                records.put(Record { value, ..record }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn delete_order(&self, record: Record) -> Result<(), StoreError> {
        self.lasting.records.put(Record { expires: Micros::ZERO, ..record }).await
    }
}

pub(super) fn granted(order: &Order) -> u64 {
    if let OrderKind::Grant(amount) = order.kind { amount } else { 0 }
}

pub(super) fn system_time(utc: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from(utc.min(NEVER))
}

pub(super) fn utc(time: SystemTime) -> Micros {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().into()
}
