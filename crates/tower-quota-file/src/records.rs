//! The orders and a tool's resets: in memory, with each change written by the next save.

use std::sync::{Arc, Mutex};

use tower_quota_core::{Adjust, Charge, Counters, KeyHash, MemoryRecords, Micros, Record, Rule};

use crate::lock;

type Opened = (Vec<Rule>, Arc<dyn Counters>);

/// The list in which the command leaves a reset for the server, which alone changes spending.
pub(crate) const RESETS: &str = "resets";

pub(crate) struct Lists {
    pub(crate) memory: MemoryRecords,
    /// Each with the name of its list.
    pub(crate) unsaved: Mutex<Vec<(&'static str, Record)>>,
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

/// The reverse of [`reset`]. `None` if its rule is not among `rules`.
fn read_reset(reset: &Record, rules: &[Rule]) -> Option<(Charge, Adjust)> {
    let (key, text) = reset.id.split_first_chunk()?;
    let text = str::from_utf8(text).ok()?;
    let (change, text) = match text.strip_prefix(UNBLOCK) {
        Some(rest) => (Adjust::Unblock, rest),
        None => (Adjust::Reset, text),
    };
    let (limit, text) = text.split_once(' ')?;
    let (billing_day, identity) = text.split_once(' ')?;
    let policy = rules.iter().position(|rule| rule.identity() == identity)?;
    let key = KeyHash([u64::from_be_bytes(*key), 0]);
    let mut charge = Charge::new(policy, key, limit.parse().ok()?, 0);
    charge.billing_day = billing_day.parse().ok()?;
    Some((charge, change))
}

impl Lists {
    /// Returns false if the reset has to wait for rules that have its policy.
    pub(crate) fn carry_out(&self, reset: &Record) -> bool {
        let Some((rules, counters)) = lock(&self.opened).clone() else { return false };
        let Some((charge, change)) = read_reset(reset, &rules) else { return false };
        drop(counters.adjust(&charge, change));
        true
    }
}
