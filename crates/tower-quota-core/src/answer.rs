//! What a store's operations return.

use std::fmt;
use std::pin::Pin;

use crate::charge::Charge;

/// A future that borrows nothing.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// What an operation of [`Counters`](crate::Counters) returns: a value or a failure, now or later.
pub type Reply<T> = Answer<Result<T, StoreError>>;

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
