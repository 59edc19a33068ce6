//! The store's lists: in memory, with each change written by the next save.

use std::sync::{Arc, Mutex};

use tower_quota_core::{Adjust, Charge, Counters, KeyHash, MemoryRecords, Micros, Record, Rule};

use crate::lock;

type Opened = (Vec<Rule>, Arc<dyn Counters>);

/// The list in which the command leaves a reset for the server, which alone changes spending.
pub(crate) const RESETS: &str = "resets";

pub(crate) struct Lists {
    pub(crate) memory: MemoryRecords,
    pub(crate) unsaved: Mutex<Vec<(String, Record)>>,
    /// The newest rules, under which a reset is carried out.
    pub(crate) opened: Mutex<Option<Opened>>,
}

/// Begins the text of a reset that only lifts the block. Release 0.2.0 cannot read it, and so leaves it alone.
const UNBLOCK: &str = "unblock ";

/// A reset's id is its key, and then its limit, billing day and rule as text.
pub(crate) fn reset(rule: &Rule, charge: &Charge, change: Adjust) -> Record {
    let kind = if change == Adjust::Unblock { UNBLOCK } else { "" };
    let text = format!("{kind}{} {} {}", charge.limit, charge.billing_day, rule.identity());
    Record {
        id: [&charge.key.0[0].to_be_bytes(), text.as_bytes()].concat(),
        value: Vec::new(),
        expires: Micros(i64::MAX as u64),
    }
}

impl Lists {
    /// Returns false if the reset has to wait for rules that have its policy.
    pub(crate) fn carry_out(&self, reset: &Record) -> bool {
        let carry_out = || {
            let (key, text) = reset.id.split_first_chunk()?;
            let text = str::from_utf8(text).ok()?;
            let (change, text) = text
                .strip_prefix(UNBLOCK)
                .map_or((Adjust::Reset, text), |rest| (Adjust::Unblock, rest));
            let [limit, billing_day, identity] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let (rules, counters) = lock(&self.opened).clone()?;
            let policy = rules.iter().position(|rule| rule.identity() == identity)?;
            let mut charge =
                Charge::new(policy, KeyHash([u64::from_be_bytes(*key), 0]), limit.parse().ok()?, 0);
            charge.billing_day = billing_day.parse().ok()?;
            Some(counters.adjust(&charge, change))
        };
        carry_out().is_some()
    }
}
