//! The interface between a limiter and the place where spending is kept.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use crate::charge::{Charge, Outcome, Receipt};
use crate::key::{KeyHash, KeyPart};
use crate::records::Records;
use crate::rule::Rule;
use crate::time::Micros;

/// A future that borrows nothing.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// What an operation of [`Counters`] returns: a value or a failure, now or later.
pub type Reply<T> = Answer<Result<T, StoreError>>;

/// Where spending is kept: memory, Redis, or a wrapper around another store.
///
/// To write one, keep a [`State`](crate::State) for each key and let [`Step`](crate::Step) do the
/// arithmetic. The `conformance` feature of `tower-quota-core` has the tests that it should pass.
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// Prepares for one version of the policies. Rules with an equal [`Rule::identity`] share
    /// their spending, for at least as long as any of their counters is alive.
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters>;

    /// Completes when every change accepted so far is safely kept, or when that has failed.
    fn flush(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    /// Its orders and its ledger. With none, grants, overrides, bans and usage stay in each process.
    fn records(&self) -> Option<Arc<dyn Records>> {
        None
    }

    /// The store that has its [`local`](Rule::local) policies, if that is another.
    fn local(&self) -> Option<Arc<dyn Store>> {
        None
    }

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

    fn local(&self) -> Option<Arc<dyn Store>> {
        S::local(self)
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

/// How a committed charge ends. Either way frees a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The request ran, at this final price. What still counts of an excess is refunded, and a
    /// shortfall is spent now, even past the limit.
    Price(u64),
    /// The request never ran, so the charge is taken back.
    NeverRan,
}

impl End {
    /// The final price, which is 0 for a request that never ran.
    pub fn price(self) -> u64 {
        if let Self::Price(price) = self { price } else { 0 }
    }
}

/// A change to one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adjust {
    /// Forgets the spending and the block. Held slots stay held.
    Reset,
    /// Refuses the key for at least this long from now.
    Block(Micros),
    /// Spends, even past the limit, what still counts of an amount that was admitted elsewhere.
    Spend {
        /// In the policy's unit.
        amount: u64,
        /// How long ago it was admitted.
        age: Micros,
        /// How long a bucket then needed to refill what had been spent before it.
        refill_delay: Micros,
    },
    /// Gives back an amount that was admitted `age` ago and has no receipt here. A bucket gives back
    /// all of it, and a window or a log what it still holds from that time.
    Refund {
        /// In the policy's unit.
        amount: u64,
        /// How long ago it was admitted.
        age: Micros,
    },
    /// Takes a slot under this id, even past the limit.
    Hold(u64),
    /// Frees the slot that was taken under this id.
    Release(u64),
}

impl Adjust {
    /// Spends `amount` now.
    pub fn spend(amount: u64) -> Self {
        Self::Spend { amount, age: Micros::ZERO, refill_delay: Micros::ZERO }
    }
}

/// A value that is either here or on its way. Await it when either will do.
pub enum Answer<T> {
    /// Known at once, with no allocation.
    Ready(T),
    /// Known when the future completes.
    Pending(BoxFuture<T>),
}

impl<T: 'static> Answer<T> {
    /// The value, if it is here already.
    pub fn ready(self) -> Option<T> {
        match self {
            Self::Ready(value) => Some(value),
            Self::Pending(_) => None,
        }
    }

    /// Applies `change` to the value, now or when it comes.
    #[inline]
    pub fn map<U>(self, change: impl FnOnce(T) -> U + Send + 'static) -> Answer<U> {
        match self {
            Self::Ready(value) => Answer::Ready(change(value)),
            Self::Pending(value) => Answer::Pending(Box::pin(async { change(value.await) })),
        }
    }
}

impl<T: Send + 'static> IntoFuture for Answer<T> {
    type Output = T;
    type IntoFuture = BoxFuture<T>;

    fn into_future(self) -> BoxFuture<T> {
        match self {
            Self::Ready(value) => Box::pin(std::future::ready(value)),
            Self::Pending(future) => future,
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Answer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready(value) => f.debug_tuple("Ready").field(value).finish(),
            Self::Pending(_) => f.write_str("Pending"),
        }
    }
}

/// A store could not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    message: Box<str>,
    policies: Box<[usize]>,
}

impl StoreError {
    /// An error with this message, which must hold no key and no password.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into().into(), policies: Box::default() }
    }

    /// Says that only the charges under these policies failed, as when one node of a cluster is down.
    #[must_use]
    pub fn only_for(self, policies: impl IntoIterator<Item = usize>) -> Self {
        Self { policies: policies.into_iter().collect(), ..self }
    }

    /// Whether `charge` is among those that failed.
    pub fn concerns(&self, charge: &Charge) -> bool {
        self.policies.is_empty() || self.policies.contains(&charge.policy)
    }
}
