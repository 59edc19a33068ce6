//! The list of a policy's callers, which is what lets usage be listed although keys are hashed.
//!
//! A caller has a record for each period and billing day that it has been charged under, so that a
//! change of plan hides no spending. Its id is the key (16 bytes), the period (4) and the day (1). Its value is JSON.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};
use tower_quota_core::{
    Adjust, Algorithm, CALLERS, Charge, KeyHash, Limit, Micros, Period, Record, StoreError,
};

use super::account::Account;
use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::label::Label;
use super::orders::{allowance_from_json, allowance_to_json};
use super::recent;
use crate::policy::Allowance;

static WRITTEN: AtomicU64 = AtomicU64::new(0);
const DAY: Micros = Micros::from_seconds(86_400);

/// A caller as it was last seen under one period and billing day.
pub(super) struct Listed {
    pub(super) key: KeyHash,
    pub(super) label: Label,
    /// `None` if it had the policy's own limit, which may have changed since.
    pub(super) allowance: Option<Allowance>,
    pub(super) billing_day: u8,
    /// The limit that it was charged under.
    pub(super) charged: Limit,
    /// By the calendar, nothing of what it spent can be read any more.
    pub(super) is_past: bool,
}

fn roster(policy: &ActivePolicy) -> String {
    format!("{CALLERS}{:016x}", policy.id)
}

impl ActivePolicies {
    /// Puts the caller on its policy's list, if there is one. `charged` is its limit under orders.
    pub(super) fn note_caller(&self, Account { charge, allowance, key }: &Account, charged: Limit) {
        let (policy, now) = (&self.policies[charge.policy], self.lasting.clock.now());
        let mut charge = *charge;
        charge.limit = charged;
        let Some(refusals) = self.refusal_count(&charge) else { return };
        if !self.recent.is_news(
            charge.policy,
            charge.key,
            (allowance, charge.billing_day, charged),
            now.monotonic,
        ) {
            return;
        }
        let allowance = Some(*allowance).filter(|allowance| *allowance != policy.limit.into());
        // It is listed while a request in the next minute could still be read as usage.
        let [.., end, next] =
            self.rules[refusals.policy].windows(&refusals, now.utc + recent::SPAN);
        let is_aligned =
            self.rules[charge.policy].algorithm.for_limit(&charged) == Algorithm::FixedWindow;
        let until = if is_aligned && !policy.definition.is_metered() { end } else { next };
        let value = json!({
            "until": until.0,
            "caller": self.label(policy, key).to_json(),
            "allowance": allowance.map(allowance_to_json),
            "charged": allowance_to_json(charged.into()),
            "seen": now.utc.0,
            // Of two that are written in the same microsecond, this tells the later.
            "number": WRITTEN.fetch_add(1, Relaxed),
        });
        // A change of time zone can make a period end that much later: by a whole one if it joins the next.
        let is_dated = is_aligned && charged.period().is_dated();
        let expires = if is_dated { until + (next - end) + DAY + DAY } else { until };
        let seconds = if let Period::Seconds(seconds) = charged.period() { seconds } else { 0 };
        let id =
            [&charge.key.to_bytes()[..], &seconds.to_be_bytes(), &[charge.billing_day]].concat();
        let record = Record { id, value: value.to_string().into(), expires };
        if let Some(Err(error)) = self.lasting.records.put(&roster(policy), record).ready()
            && self.first_warning("roster", policy.name())
        {
            tracing::error!(target: "tower_quota", policy = policy.name(), cause = %error, "a caller cannot be listed, so `top` and `export` will miss it");
        }
    }

    pub(super) fn note_refusal(&self, account: &Account, charged: Limit) {
        self.note_caller(account, charged);
        let Some(count) = self.refusal_count(&account.charge) else { return };
        drop(self.counters.adjust(&count, Adjust::spend(1)));
        self.move_month(&count);
    }

    /// Where the caller's refusals are counted: by the period of its limit, or by the day if that is shorter.
    pub(super) fn refusal_count(&self, charge: &Charge) -> Option<Charge> {
        let (rule, period) =
            (self.policies[charge.policy].side_counts.refusals?, charge.limit.period());
        let limit = if period == Period::Month || period.length() > DAY {
            charge.limit
        } else {
            Limit::per_day(1).ok()?
        };
        let mut count = Charge::new(rule, charge.key, limit.unlimited(), 0);
        count.billing_day = charge.billing_day;
        Some(count)
    }

    /// The records of the caller with this key, or of all. A caller's are together, the newest first.
    pub(super) async fn listed(
        &self,
        policy: &ActivePolicy,
        key: Option<KeyHash>,
    ) -> Result<Vec<Listed>, StoreError> {
        let records = self
            .lasting
            .records
            .read(&roster(policy), &key.map_or(Vec::new(), |key| key.to_bytes().into()))
            .await?;
        let now = self.lasting.clock.now().utc;
        let read = |record: &Record| {
            let value: Value = serde_json::from_slice(&record.value).ok()?;
            let key = *record.id.first_chunk()?;
            let listed = Listed {
                key: KeyHash::from_bytes(key),
                label: Label::from_json(&value["caller"])?,
                allowance: allowance_from_json(&value["allowance"]),
                billing_day: *record.id.last()?,
                charged: allowance_from_json(&value["charged"])?.limit()?,
                is_past: value["until"].as_u64().is_some_and(|until| until <= now.0),
            };
            Some(((key, Reverse((value["seen"].as_u64()?, value["number"].as_u64()))), listed))
        };
        let mut all: Vec<_> =
            records.iter().filter(|record| record.expires > now).filter_map(read).collect();
        all.sort_by_key(|(place, _)| *place);
        Ok(all.into_iter().map(|(_, listed)| listed).collect())
    }
}
