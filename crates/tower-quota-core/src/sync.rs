//! The locks and atomics that the memory store's correctness rests on. Under `--cfg shuttle` they are
//! shuttle's, so that a model checker decides which thread runs at each of them.

#[cfg(not(shuttle))]
pub(crate) use std::sync::{Mutex, MutexGuard, atomic::AtomicUsize};

#[cfg(shuttle)]
pub(crate) use shuttle::sync::{Mutex, MutexGuard, atomic::AtomicUsize};

/// Locks a mutex whose contents a panic cannot leave half-changed.
#[inline(always)]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
