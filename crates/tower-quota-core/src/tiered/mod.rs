//! A remote store with this process's memory beside it.
//!
//! Each charge is decided in one *tier*: the remote store, the store of `local` policies, a share that was paid
//! for ahead (`leasing`), or in an outage the *mirror*. That is a memory store which holds what the remote store
//! last reported of each key. What the mirror admits is handed to the remote store at once, or, if a refund could
//! still avert a block, when the charge ends.

mod admit;
mod busy;
mod lease;
mod leasing;
mod mirror;
mod records;
mod refusals;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use self::admit::Request;
use self::lease::Leases;
use self::leasing::Leasing;
use self::mirror::rehashed;
use self::records::TieredRecords;
use self::refusals::{Lookup, Refusals};
use crate::answer::{Answer, Reply};
use crate::change::{Adjust, End};
use crate::charge::{Charge, Outcome, Receipt, Tier};
use crate::clock::Clock;
use crate::key::{KeyHash, KeyPart};
use crate::memory::{MemoryStore, Opened, Role};
use crate::random::random;
use crate::records::Records;
use crate::rule::{Algorithm, OnFailure, Rule};
use crate::store::{Counters, Store};
use crate::sync::{Mutex, lock};
use crate::time::Micros;

/// Wraps a remote store, and decides what that store is not asked or cannot answer: policies that
/// are [`local`](Rule::local), repeated refusals, and everything under
/// [`on_failure`](Rule::on_failure) while it is down.
///
/// With [`OnFailure::Local`], it carries on from what the store last [reported](Rule::report) of
/// each key, and hands the store all that it does meanwhile as [`Adjust`]s. Its `admit` fails only
/// for a policy that fails closed.
///
/// It repeats a refusal to an equal request without asking the store, until the wait is over or for a second at
/// most. So a reset by another process can take a second, and what such a refusal says of the request's other
/// policies can be a second old. It always asks about slots, refundable charges, and a cost that is refused while
/// some quota is left.
#[derive(Debug)]
pub struct Tiered {
    remote: Arc<dyn Store>,
    local: Arc<dyn Store>,
    mirror: MemoryStore,
    clock: Arc<dyn Clock>,
    leases: Arc<Leases>,
    /// The versions of the policies that may hold shares.
    versions: Mutex<Vec<Weak<Tiers>>>,
}

/// A [`Tiered`] store, opened for one version of the policies.
struct Tiers {
    rules: Vec<Rule>,
    remote: Arc<dyn Counters>,
    local: Arc<dyn Counters>,
    mirror: Opened,
    clock: Arc<dyn Clock>,
    refusals: Refusals,
    leases: Arc<Leases>,
    leasing: Leasing,
    /// For shares, and slots taken in an outage. It starts at random, so that processes give out different ids.
    next_id: AtomicU64,
}

impl Tiered {
    /// Keeps `local` policies in the store `local`. What is counted here goes by `clock`.
    pub fn new(remote: Arc<dyn Store>, local: Arc<dyn Store>, clock: Arc<dyn Clock>) -> Self {
        Self {
            remote,
            local,
            mirror: MemoryStore::with_clock(Arc::clone(&clock)),
            clock,
            leases: Arc::default(),
            versions: Mutex::default(),
        }
    }

    /// Wraps `store` if it [is remote](Store::is_remote), with `local` policies in memory.
    pub fn around(store: Arc<dyn Store>, clock: Arc<dyn Clock>) -> Arc<dyn Store> {
        if !store.is_remote() {
            return store;
        }
        Arc::new(Self::new(store, Arc::new(MemoryStore::with_clock(Arc::clone(&clock))), clock))
    }
}

impl Store for Tiered {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        let mirror = self.mirror.open_tables(rules, Role::Mirror);
        let mut reporting = rules.to_vec();
        for rule in reporting.iter_mut().filter(|rule| rule.on_failure == OnFailure::Local) {
            rule.observer = mirror::observer(mirror.clone());
        }
        let tiers = Arc::new(Tiers {
            rules: rules.to_vec(),
            remote: self.remote.open(&reporting),
            local: self.local.open(rules),
            mirror,
            clock: Arc::clone(&self.clock),
            refusals: Refusals::default(),
            leases: Arc::clone(&self.leases),
            leasing: Leasing::default(),
            next_id: (random() >> 1).into(),
        });
        let mut versions = lock(&self.versions);
        versions.retain(|tiers| tiers.strong_count() > 0);
        versions.push(Arc::downgrade(&tiers));
        Arc::new(tiers)
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        let local = self.local.records();
        let shared = self.remote.records().or_else(|| local.clone())?;
        Some(Arc::new(TieredRecords { shared, local: local.and_then(|local| local.ledger()) }))
    }

    fn flush(&self) -> Reply<()> {
        for tiers in lock(&self.versions).iter().filter_map(Weak::upgrade) {
            tiers.end_leases();
        }
        let (local, remote) = (self.local.flush(), self.remote.flush());
        Answer::Pending(Box::pin(async { local.await.and(remote.await) }))
    }

    fn is_remote(&self) -> bool {
        false
    }
}

impl Tiers {
    fn tier(&self, charge: &Charge) -> Tier {
        if self.rules.get(charge.policy).is_none_or(|rule| rule.local) {
            Tier::Local
        } else {
            Tier::Remote
        }
    }

    /// The counters of `tier`, and the charge as they know it.
    fn counters_for(&self, tier: Tier, charge: &Charge) -> (&dyn Counters, Charge) {
        match tier {
            Tier::Local => (&*self.local, rehashed(&*self.local, charge)),
            Tier::Mirror => (&self.mirror, rehashed(&self.mirror, charge)),
            Tier::Remote | Tier::Lease | Tier::Open | Tier::Closed => (&*self.remote, *charge),
        }
    }

    /// Makes a change to a remote key in the mirror too, where it counts until the store reports.
    fn adjust_mirror(&self, charge: &Charge, change: Adjust) {
        if self.rules[charge.policy].on_failure == OnFailure::Local {
            drop(self.mirror.adjust(&rehashed(&self.mirror, charge), change));
        }
    }

    /// Ends a charge where it was committed, and nowhere else.
    fn end_in_its_tier(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        if receipt.tier == Tier::Lease {
            self.end_drawn(charge, receipt, end.price());
            // Asking the remote store would undo what the lease saves, so the standing stays as it was.
            return Answer::Ready(Ok(Outcome::default()));
        }
        let (counters, charge) = self.counters_for(receipt.tier, charge);
        counters.end(&charge, receipt, end)
    }

    /// Ends a charge in the remote store, and has the mirror follow.
    fn end_remote(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        let age = milliseconds(self.clock.now().monotonic).wrapping_sub(receipt.received);
        let change = match charge.is_slot() {
            true => Some(Adjust::Release(receipt.id)),
            false => self.repricing(charge, end.price(), Micros(u64::from(age) * 1000)),
        };
        if let Some(change) = change {
            self.adjust_mirror(charge, change);
        }
        self.remote.end(charge, receipt, end)
    }

    /// Whether a charge that is made in an outage is held back from the remote store until it ends.
    /// There it would count as settled, and so could start a block.
    fn waits_for_its_end(&self, charge: &Charge) -> bool {
        charge.refundable && self.rules[charge.policy].block_for > Micros::ZERO
    }

    /// The change that makes the remote store spend `amount` of a charge that the mirror has committed.
    fn spending(&self, charge: &Charge, receipt: Receipt, amount: u64) -> Adjust {
        Adjust::Spend {
            amount,
            age: self.clock.now().monotonic - receipt.at,
            refill_delay: Micros(receipt.mark)
                - receipt.at
                - charge.limit.time_to_refill(charge.cost),
        }
    }

    /// The change that replaces a charge that is `age` old by its price, in a tier that has no receipt for it.
    fn repricing(&self, charge: &Charge, price: u64, age: Micros) -> Option<Adjust> {
        let refilled = match self.rules[charge.policy].algorithm.for_limit(&charge.limit) {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                age.0 / charge.limit.time_to_refill(1).0.max(1)
            }
            _ => 0,
        };
        match charge.cost.saturating_sub(price.max(refilled)) {
            0 => (price > charge.cost).then(|| Adjust::spend(price - charge.cost)),
            amount => Some(Adjust::Refund { amount, age }),
        }
    }

    /// Tells the remote store how a charge that was made in an outage has ended. It knows of the
    /// charge already, unless that [waits](Self::waits_for_its_end).
    fn write_back(&self, charge: &Charge, receipt: Receipt, price: u64) {
        let settled = Charge { refundable: false, ..*charge };
        let send = |change| drop(self.remote.adjust(&settled, change));
        if charge.is_slot() {
            send(Adjust::Release(receipt.id));
            return;
        }
        let age = self.clock.now().monotonic - receipt.at;
        if self.waits_for_its_end(charge) {
            let amount = price.min(charge.cost);
            if amount > 0 {
                send(self.spending(charge, receipt, amount));
            }
            if price > charge.cost {
                send(Adjust::spend(price - charge.cost));
            }
        } else if let Some(change) = self.repricing(charge, price, age) {
            send(change);
        }
    }
}

/// It wraps, so only differences mean anything.
fn milliseconds(time: Micros) -> u32 {
    (time.0 / 1000) as u32
}

impl Counters for Arc<Tiers> {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.remote.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        if charges.iter().all(|charge| self.tier(charge) == Tier::Local) {
            return self.admit_here(Tier::Local, charges);
        }
        if let Some(outcomes) = self.draw_all(charges) {
            return Answer::Ready(Ok(outcomes));
        }
        match self.refusals.look_up(charges, self.clock.now().monotonic) {
            Lookup::Hit(outcomes) => Answer::Ready(Ok(outcomes)),
            Lookup::Miss(asked) => {
                let mut request = Request::new(Self::clone(self), charges);
                Answer::Pending(Box::pin(async move { request.decide(asked).await }))
            }
        }
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        if end.price() < charge.cost && !charge.refundable && !charge.is_slot() {
            self.refusals.clear();
        }
        match receipt.tier {
            Tier::Mirror => self.write_back(charge, receipt, end.price()),
            Tier::Remote => return self.end_remote(charge, receipt, end),
            _ => {}
        }
        self.end_in_its_tier(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        let (counters, charge) = self.counters_for(self.tier(charge), charge);
        counters.peek(&charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        if matches!(change, Adjust::Reset | Adjust::Unblock | Adjust::Block(_)) {
            self.refusals.clear();
        }
        if matches!(change, Adjust::Reset | Adjust::Block(_)) && self.rules[charge.policy].leases {
            self.end_lease(charge, None);
        }
        let tier = self.tier(charge);
        // A reset may fail, so the mirror takes it from the store's report.
        if tier == Tier::Remote && change != Adjust::Reset {
            self.adjust_mirror(charge, change);
        }
        let (counters, charge) = self.counters_for(tier, charge);
        counters.adjust(&charge, change)
    }
}
