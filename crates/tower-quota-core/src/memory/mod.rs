//! The store in this process's memory.
//!
//! Each policy's keys are spread over small hash maps, each behind a mutex, so that growing, sweeping and evicting
//! only ever walk one. A key is a 64-bit SipHash under a random secret, with 32 bytes of state. A request locks all
//! its keys before judging any, in an order that survives reloads, and no lock spans an await.

mod decide;
mod evict;
mod gauges;
mod saved;
mod sweep;
mod table;
mod waiting;

use std::collections::HashMap;
use std::fmt;
use std::hash::Hasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use siphasher::sip::SipHasher13;

use self::decide::{Decision, blank_outcomes};
pub use self::saved::Saved;
use self::sweep::Sweeper;
use self::table::{Table, Visited};
use crate::algorithm::shape;
use crate::answer::{Answer, Reply, StoreError};
use crate::change::{Adjust, End};
use crate::charge::{Charge, Outcome, Receipt};
use crate::clock::{Clock, SystemClock};
use crate::key::{KeyHash, KeyPart};
use crate::limit::Period;
use crate::random::random;
use crate::records::{MemoryRecords, Records};
use crate::rule::{Algorithm, Rule, queue_time};
use crate::state::Stepper;
use crate::store::{Counters, Store};
use crate::sync::{Mutex, lock};

/// Keeps spending in this process. Clones share it.
///
/// There is no background task. Every 30 seconds, passing requests sweep out the keys that have refilled, a little
/// each. So a store with no traffic at all keeps its memory until some comes.
///
/// At [`Rule::max_keys`], a policy evicts refilled keys first, then those with the fewest requests, and among those
/// the smallest share spent and the newest. Throttled keys and those that were lately blocked come after all these,
/// and blocked ones last. It never evicts a lifetime, or a key with a slot or a refundable charge in flight, even
/// if that takes it past the cap.
#[derive(Clone)]
pub struct MemoryStore(Arc<Tables>);

struct Tables {
    clock: Arc<dyn Clock>,
    hasher: SipHasher13,
    /// By [`Rule::identity`]. A table lives as long as any counters that use it.
    by_identity: Mutex<HashMap<String, Weak<Table>>>,
    /// The source of table ids and of waiters' tickets.
    serial: AtomicU64,
    sweeper: Sweeper,
    records: Arc<MemoryRecords>,
    /// Every table of a store that is saved. It keeps those that no policy uses just now.
    saved: Option<Mutex<Vec<Saved>>>,
}

/// The store's [`Counters`].
#[derive(Clone)]
pub(crate) struct Opened {
    store: Arc<Tables>,
    rules: Arc<[Rule]>,
    /// For each rule: its own, that of its calendar months, and that of its lifetimes.
    tables: Arc<[[Arc<Table>; 3]]>,
}

/// What the tables are opened for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Store,
    /// A copy of what a remote store has, which may evict any key.
    Mirror,
}

impl MemoryStore {
    /// An empty store on the [`SystemClock`].
    pub fn new() -> Self {
        Self::with_clock(Arc::new(SystemClock::new()))
    }

    /// An empty store on `clock`.
    pub fn with_clock(clock: Arc<dyn Clock>) -> Self {
        // A model checker has to be able to repeat a run.
        let [k0, k1] = [0, 1].map(|n| if cfg!(shuttle) { n } else { random() });
        Self::with_secret(clock, [k0, k1], false)
    }

    fn with_secret(clock: Arc<dyn Clock>, [k0, k1]: [u64; 2], is_saved: bool) -> Self {
        Self(Arc::new(Tables {
            records: Arc::new(MemoryRecords::new(Arc::clone(&clock))),
            clock,
            saved: is_saved.then(Mutex::default),
            hasher: SipHasher13::new_with_keys(k0, k1),
            by_identity: Mutex::default(),
            serial: AtomicU64::new(0),
            sweeper: Sweeper::default(),
        }))
    }

    /// How many keys are held, over all policies.
    pub fn keys(&self) -> usize {
        self.sum(|table| table.len.load(Relaxed))
    }

    fn sum(&self, count: impl Fn(Arc<Table>) -> usize) -> usize {
        lock(&self.0.by_identity).values().filter_map(Weak::upgrade).map(count).sum()
    }

    /// The table of the rules with this identity.
    fn table(&self, identity: String, max_keys: usize) -> Arc<Table> {
        let Tables { by_identity, serial, sweeper, saved, .. } = &*self.0;
        let mut by_identity = lock(by_identity);
        by_identity.get(&identity).and_then(Weak::upgrade).unwrap_or_else(|| {
            let table =
                Arc::new(Table::new(serial.fetch_add(1, Relaxed), max_keys, saved.is_some()));
            sweeper.add(&table);
            if let Some(saved) = saved {
                lock(saved).push(Saved { identity: identity.clone(), table: Arc::clone(&table) });
            }
            by_identity.insert(identity, Arc::downgrade(&table));
            table
        })
    }

    pub(crate) fn open_tables(&self, rules: &[Rule], role: Role) -> Opened {
        lock(&self.0.by_identity).retain(|_, table| table.strong_count() > 0);
        let tables = |rule: &Rule| {
            [Period::AtOnce, Period::Month, Period::Lifetime].map(|period| {
                let table = self.table(rule.identity_for(period), rule.max_keys);
                table.make_maps_for(rule.max_keys);
                let is_capped = period != Period::Lifetime || role == Role::Mirror;
                let max_keys = if is_capped { rule.max_keys.max(1) } else { usize::MAX };
                table.max_keys.store(max_keys, Relaxed);
                table.gauges.open(rule, table.len.load(Relaxed));
                table
            })
        };
        let tables = rules.iter().map(tables).collect();
        Opened { store: Arc::clone(&self.0), rules: rules.into(), tables }
    }
}

impl Store for MemoryStore {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        Arc::new(self.open_tables(rules, Role::Store))
    }

    fn flush(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        Some(self.0.records.clone())
    }

    fn is_remote(&self) -> bool {
        false
    }
}

impl Opened {
    #[inline]
    fn table(&self, charge: &Charge) -> Result<&Table, StoreError> {
        let table = (charge.policy < self.tables.len()).then(|| self.table_of(charge));
        table.ok_or_else(|| StoreError::new("a charge names a policy that was not opened"))
    }

    #[inline]
    fn table_of(&self, charge: &Charge) -> &Table {
        let [own, months, lifetimes] = &self.tables[charge.policy];
        match charge.limit.period() {
            Period::Seconds(_) | Period::AtOnce => own,
            Period::Lifetime => lifetimes,
            _ => months,
        }
    }

    /// Equal for the charges whose policies share their state, in any version of the policies.
    #[inline]
    pub(crate) fn table_id(&self, charge: &Charge) -> u64 {
        self.table_of(charge).id
    }

    /// Runs `change` on the charge's key, and keeps the key only if it then holds something. If
    /// that `may_insert` a key, room is made for it first. Otherwise it changes nothing worth saving.
    pub(crate) fn update<T>(
        &self,
        charge: &Charge,
        may_insert: bool,
        change: impl FnMut(Stepper<'_>) -> T,
    ) -> Reply<T> {
        self.update_in_shape(charge, may_insert, change)
    }

    fn update_in_shape<const SHAPE: u8, T>(
        &self,
        charge: &Charge,
        may_insert: bool,
        mut change: impl FnMut(Stepper<'_, SHAPE>) -> T,
    ) -> Reply<T> {
        Answer::Ready(self.table(charge).map(|table| {
            let (mut may_overfill, mut done) = (!may_insert, None);
            loop {
                table.lock(Table::key(charge)).visit(may_overfill, |state, _| {
                    let now = self.store.clock.now();
                    let step = Stepper::new(state, &self.rules[charge.policy], charge, now);
                    done = Some((change(step), now));
                    Visited { is_kept: !state.is_empty(now.monotonic), has_changed: may_insert }
                });
                if let Some((result, now)) = done {
                    self.store.sweeper.tick(now.monotonic);
                    return result;
                }
                may_overfill = evict::make_room(table, self.store.clock.now().monotonic);
            }
        }))
    }
}

impl Counters for Opened {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        let [part @ KeyPart::Address(IpAddr::V4(_))] = key else {
            return KeyHash([hash_in_pieces(&self.store.hasher, key), 0]);
        };
        // With a new hasher and a known length, the compiler keeps all of this in registers.
        let (first, second) = self.store.hasher.keys();
        let mut hasher = SipHasher13::new_with_keys(first, second);
        part.write(
            #[inline(always)]
            |bytes| bytes.iter().for_each(|&byte| hasher.write_u8(byte)),
        );
        KeyHash([hasher.finish(), 0])
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        let mut decision = Decision::new(None, self.store.clock.now());
        let mut outcomes = blank_outcomes(charges);
        if let Err(error) = self.decide(charges, &mut outcomes, &mut decision) {
            return Answer::Ready(Err(error));
        }
        self.store.sweeper.tick(decision.now.monotonic);
        if !decision.admitted && queue_time(&self.rules, charges, &outcomes).is_some() {
            return waiting::wait_for_slots(self, charges, decision.now.monotonic);
        }
        Answer::Ready(Ok(outcomes))
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        match self.rules.get(charge.policy).map(|rule| rule.algorithm.for_limit(&charge.limit)) {
            Some(Algorithm::TokenBucket) => {
                self.update_in_shape::<{ shape::BUCKET }, _>(charge, true, |mut step| {
                    step.end(receipt, end)
                })
            }
            _ => self.update(charge, true, |mut step| step.end(receipt, end)),
        }
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.update(charge, false, |mut step| step.peek())
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        // A reset takes the next generation, so no key that is inserted later may have that one.
        if let (Adjust::Reset, Ok(table)) = (change, self.table(charge)) {
            table.insertions.fetch_add(1, Relaxed);
        }
        self.update(charge, true, |mut step| step.adjust(change))
    }
}

#[inline(never)]
fn hash_in_pieces(hasher: &SipHasher13, key: &[KeyPart<'_>]) -> u64 {
    let mut hasher = *hasher;
    for part in key {
        part.write(
            #[inline(always)]
            |bytes| hasher.write(bytes),
        );
    }
    hasher.finish()
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_use = |table: Arc<Table>| table.map_count() * table.len.load(Relaxed).min(1);
        let (keys, maps) = (self.keys(), self.sum(in_use));
        f.debug_struct("MemoryStore")
            .field("keys", &keys)
            .field("maps", &maps)
            .finish_non_exhaustive()
    }
}
