//! Release 0.2 kept a month among the keys of its policy's algorithm, where a key does not show its period.
//! Such a month moves to the fixed windows when its caller is next seen.

use std::sync::Arc;

use tower_quota_core::internal::Saved;
use tower_quota_core::{
    Adjust, Algorithm, Charge, Counters, End, KeyHash, KeyPart, MemoryStore, Outcome, Period,
    Receipt, Reply, Rule, State, Store,
};

pub(crate) struct Months {
    counters: Arc<dyn Counters>,
    /// For each rule: where its months belong, and where else the file has keys of its policy.
    tables: Vec<(Saved, Vec<Saved>)>,
}

impl Months {
    pub(crate) fn open(memory: &MemoryStore, rules: &[Rule]) -> Arc<dyn Counters> {
        let saved = Saved::all(memory);
        let tables = |rule: &Rule| {
            let others =
                Algorithm::ALL.into_iter().filter(|&other| other != Algorithm::FixedWindow);
            let find = |other| {
                saved.iter().find(|table| table.identity == rule.identity_under(other)).cloned()
            };
            (
                Saved::to_restore(memory, &rule.identity_under(Algorithm::FixedWindow)),
                others.filter_map(find).collect(),
            )
        };
        Arc::new(Self { counters: memory.open(rules), tables: rules.iter().map(tables).collect() })
    }

    #[inline]
    fn migrate(&self, charge: &Charge) {
        let (Period::Month, Some((own, others))) =
            (charge.limit.period(), self.tables.get(charge.policy))
        else {
            return;
        };
        for other in others {
            // Copied first and removed last, so that a request on another thread finds it in one place or the other.
            let key = Saved::key(charge);
            if let Some(month) = other.read(key).and_then(|bytes| State::from_bytes(&bytes)) {
                own.change(key, |state| {
                    if state.refills() < month.refills() {
                        *state = month;
                    }
                });
                other.change(key, |state| *state = State::new(0));
            }
        }
    }
}

impl Counters for Months {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.counters.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        for charge in charges {
            self.migrate(charge);
        }
        self.counters.admit(charges)
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.counters.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.migrate(charge);
        self.counters.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.migrate(charge);
        self.counters.adjust(charge, change)
    }
}
