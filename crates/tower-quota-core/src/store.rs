//! The interface between a limiter and the place where spending is kept.

use std::fmt;
use std::sync::Arc;

use crate::answer::Reply;
use crate::change::{Adjust, End};
use crate::charge::{Charge, Outcome, Receipt};
use crate::key::{KeyHash, KeyPart};
use crate::records::Records;
use crate::rule::Rule;

/// Where spending is kept: memory, Redis, or a wrapper around another store.
///
/// # A store of your own
///
/// Implement this and [`Counters`], whose types are in `tower_quota::store`, and give it to
/// `LimiterBuilder::store`. One in the same process takes about 100 lines.
///
/// - Keep a [`State`](crate::State) for each rule, key and period, as a value or as bytes, and change it with
///   [`Step`](crate::Step), which has every algorithm.
/// - Keep it under [`Rule::identity_for`] its period, so that a month or longer outlasts a change of algorithm.
///   Never evict a lifetime.
/// - Override [`is_remote`](Self::is_remote) if the store is in this process.
/// - [`records`](Self::records) gives the orders, and [`Records::ledger`] the usage. Return `None` to leave them
///   in each process's memory.
/// - Waiting for a slot is the store's own work, and [`queue_time`](crate::queue_time) says for how long. A store
///   with no queues refuses at once.
/// - Test it with `conformance_tests!`, from the `conformance` feature of `tower-quota-core`, and with
///   `without_queues` if it has none. Those tests cover neither outages nor the ledger.
///
/// A remote store reports a failure as a [`StoreError`](crate::StoreError). The limiter wraps it in a
/// [`Tiered`](crate::Tiered), which applies `local` and `on_failure`, and repeats a recent refusal without asking.
/// To lose nothing in an outage is much more work. The store has to:
///
/// - pass [`Step::seen`](crate::Step::seen) to [`Rule::report`] after each operation, in order;
/// - keep each [`end`](Counters::end) and [`adjust`](Counters::adjust) until it can apply it exactly once;
/// - undo an [`admit`](Counters::admit) that failed or was dropped.
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// Prepares for one version of the policies. Rules with an equal [`Rule::identity`] share
    /// their spending, for at least as long as any of their counters is alive.
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters>;

    /// Completes when every change accepted so far is safely kept, or when that has failed.
    fn flush(&self) -> Reply<()>;

    /// Its orders and its ledger. With none, grants, overrides, bans and usage stay in each process.
    fn records(&self) -> Option<Arc<dyn Records>>;

    /// Whether the store is outside this process, where it can fail. A limiter puts such a store
    /// inside a [`Tiered`](crate::Tiered), which applies `local` and `on_failure`.
    fn is_remote(&self) -> bool {
        true
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        S::open(self, rules)
    }

    fn flush(&self) -> Reply<()> {
        S::flush(self)
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        S::records(self)
    }

    fn is_remote(&self) -> bool {
        S::is_remote(self)
    }
}

/// A store, opened for one version of the policies.
///
/// `end` and `adjust` take effect whether or not their reply is awaited, so `Drop` can call them.
/// A remote store that is down keeps them, a reset aside, until it can apply each exactly once.
pub trait Counters: Send + Sync + 'static {
    /// Hashes a key so that no caller can make two collide.
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash;

    /// Decides a request, and returns an outcome for each charge. It commits all the charges or,
    /// if any is [`refusing`](crate::refusing), none. A policy appears at most once.
    ///
    /// The reply waits for a slot where the rule allows it. If it is an error, or is dropped while
    /// pending, nothing stays charged or held.
    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>>;

    /// Ends a committed charge, and says where its key stands then. A charge is ended at most
    /// once, and exactly once if it [has to be](Charge::must_end).
    ///
    /// The outcome has a receipt only if the charge held a place in a leaky bucket's queue that
    /// could not be given back.
    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome>;

    /// What `charge` would be told now. It spends nothing.
    fn peek(&self, charge: &Charge) -> Reply<Outcome>;

    /// Changes the charge's key outside any request.
    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()>;
}

/// A remote store's key as `counters` in this process know it. It is hashed again under their secret,
/// since a remote store's hash is the same for everyone.
pub fn rehashed(key: KeyHash, counters: &(impl Counters + ?Sized)) -> KeyHash {
    counters.hash(&[KeyPart::Value(key.0.map(u64::to_le_bytes).as_flattened().into())])
}
