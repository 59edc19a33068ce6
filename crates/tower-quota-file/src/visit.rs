//! A tool reads only the keys that it is asked about, so that looking at one caller takes no room for the rest.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use tower_quota_core::internal::Saved;
use tower_quota_core::{
    Adjust, Algorithm, Answer, Charge, Counters, End, KeyHash, KeyPart, MemoryStore, Outcome,
    Period, Receipt, Reply, Rule, StoreError,
};

use crate::batch::Restoring;
use crate::database::Database;
use crate::error::Cause;
use crate::lock;

/// Each key takes a pass over its rule's batches, so after this many the whole rule is read.
const FEW_KEYS: usize = 4;

/// What a tool has yet to read.
pub(crate) struct Unread {
    database: Arc<Mutex<Database>>,
    memory: MemoryStore,
    /// The rules that have not been read whole, each with the keys that have been read of it.
    rules: Mutex<HashMap<String, HashSet<u64>>>,
}

impl Unread {
    pub(crate) fn new(
        database: &Arc<Mutex<Database>>,
        memory: &MemoryStore,
    ) -> Result<Self, Cause> {
        let rules = lock(database).rules()?;
        // This makes each rule's table, so that `Saved::all` lists it before any key is read.
        for identity in &rules {
            Saved::to_restore(memory, identity);
        }
        let rules = rules.into_iter().map(|identity| (identity, HashSet::new())).collect();
        Ok(Self {
            database: Arc::clone(database),
            memory: memory.clone(),
            rules: Mutex::new(rules),
        })
    }

    /// Reads one key of a rule, or with `None` all of them, unless that has been done.
    pub(crate) fn read(&self, identity: &str, key: Option<u64>) -> Result<(), Cause> {
        let mut rules = lock(&self.rules);
        let Some(known) = rules.get_mut(identity) else { return Ok(()) };
        if key.is_some_and(|key| known.contains(&key)) {
            return Ok(());
        }
        let only = if known.len() < FEW_KEYS { key } else { None };
        let mut restoring = Restoring::new(&self.memory);
        let is_wanted = |key| only.map_or_else(|| !known.contains(&key), |only| key == only);
        lock(&self.database).each_batch(Some(identity), |batch| restoring.add(batch, is_wanted))?;
        restoring.finish();
        match only {
            Some(key) => _ = known.insert(key),
            None => _ = rules.remove(identity),
        }
        Ok(())
    }
}

/// A tool's counters.
pub(crate) struct Visiting {
    unread: Arc<Unread>,
    counters: Arc<dyn Counters>,
    rules: Vec<Rule>,
}

impl Visiting {
    pub(crate) fn new(unread: Arc<Unread>, counters: Arc<dyn Counters>, rules: &[Rule]) -> Self {
        Self { unread, counters, rules: rules.to_vec() }
    }

    fn after_reading<T>(
        &self,
        charges: &[Charge],
        ask: impl FnOnce(&dyn Counters) -> Reply<T>,
    ) -> Reply<T> {
        for charge in charges {
            let Some(rule) = self.rules.get(charge.policy) else { continue };
            let identities = match charge.limit.period() {
                // Release 0.2 kept a month under its policy's algorithm.
                Period::Month => Algorithm::ALL.map(|other| rule.identity_under(other)).into(),
                period => vec![rule.identity_for(period)],
            };
            for identity in &identities {
                if let Err(cause) = self.unread.read(identity, Some(Saved::key(charge))) {
                    let path = lock(&self.unread.database).path.clone();
                    return Answer::Ready(Err(StoreError::new(format!(
                        "cannot read the store file {path:?}: {cause}"
                    ))));
                }
            }
        }
        ask(&*self.counters)
    }
}

impl Counters for Visiting {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.counters.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        self.after_reading(charges, |counters| counters.admit(charges))
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.counters.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.after_reading(&[*charge], |counters| counters.peek(charge))
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.after_reading(&[*charge], |counters| counters.adjust(charge, change))
    }
}
