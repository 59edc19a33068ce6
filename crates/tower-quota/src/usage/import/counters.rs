//! Reading the counters that release 0.2 has left in a store.

use std::collections::HashMap;
use std::sync::Arc;

use tower_quota_core::ledger::{Earlier, Ledger, Stored};
use tower_quota_core::{Algorithm, KeyHash, Limit, Period, Rule, StoreError};

use super::formats::{Counter, read_counter};

/// For each key and period: the copy from before this release first wrote to it, and the counter as it is now.
pub(super) type Readings = HashMap<(KeyHash, Period), [Option<Counter>; 2]>;

/// Where release 0.2 kept a policy's counters.
#[derive(Clone)]
pub(crate) struct EarlierCounters {
    pub(in crate::usage) ledger: Option<Arc<dyn Ledger>>,
    /// They are in this instance's file, beside Redis.
    pub(in crate::usage) is_local: bool,
}

impl EarlierCounters {
    pub(super) fn earlier(&self) -> Option<&dyn Earlier> {
        self.ledger.as_ref()?.earlier()
    }

    /// Whether release 0.2 can have used the store.
    pub(crate) fn may_exist(&self) -> bool {
        self.earlier().is_some()
    }

    pub(super) async fn read(
        &self,
        rule: &Rule,
        keys: Vec<(KeyHash, Limit)>,
    ) -> Result<Readings, StoreError> {
        let Some(earlier) = self.earlier().filter(|_| !keys.is_empty()) else {
            return Ok(HashMap::new());
        };
        let stored = earlier.counters(rule, keys.clone()).await?;
        let read = |((key, limit), stored): ((KeyHash, Limit), [Stored; 2])| {
            ((key, limit.period()), stored.map(|stored| read_counter(&stored, limit.period())))
        };
        Ok(keys.into_iter().zip(stored).map(read).collect())
    }
}

/// The rule under which release 0.2 counted the refusals or the events of a policy.
pub(super) fn side_rule(rule: &Rule, suffix: &str) -> Rule {
    let mut side = Rule::new(format!("{}#{suffix}", rule.name), Algorithm::FixedWindow);
    (side.key, side.local, side.internal) = (rule.key.clone(), rule.local, true);
    side
}
