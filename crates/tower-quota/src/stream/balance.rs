//! Streams pay the store only about once a second. Meanwhile, those of one key share what is left here.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use tower_quota_core::{Charge, Limit, Outcome, Reply};

use crate::lock;

/// What the streams of one key in this process have used beyond their requests' charges.
#[derive(Debug, Default)]
pub(crate) struct Balance(Mutex<Sums>);

#[derive(Debug, Default)]
struct Sums {
    drawn: u128,
    /// The part of `drawn` that the store has been told of.
    paid: u128,
    /// How often the store has been asked what is left.
    readings: u64,
    /// Callers on different plans can share a key.
    ceilings: Vec<Ceiling>,
}

#[derive(Debug)]
struct Ceiling {
    limit: Limit,
    /// Answers can arrive out of order, and that of the latest reading counts.
    reading: u64,
    /// The value of `drawn` at which the quota is spent.
    most: u128,
}

impl Balance {
    fn set(&self, new: Ceiling) {
        let ceilings = &mut lock(&self.0).ceilings;
        match ceilings.iter_mut().find(|old| old.limit == new.limit) {
            Some(old) if old.reading < new.reading => *old = new,
            Some(_) => {}
            None => ceilings.push(new),
        }
    }
}

/// One stream's use of a [`Balance`].
#[derive(Debug)]
pub(crate) struct Draw {
    pub(super) unit: String,
    balance: Arc<Balance>,
    limit: Limit,
    /// The request's charge, which the stream uses up first.
    prepaid: u64,
    drawn: AtomicU64,
    is_forbidden: AtomicBool,
    /// The body has ended, so nothing that is added now will be paid.
    is_over: AtomicBool,
}

impl Draw {
    /// The standing of the admission holds until the store has been [asked](Self::ask).
    pub(crate) fn new(
        balance: Arc<Balance>,
        unit: &str,
        charge: &Charge,
        admitted: &Outcome,
    ) -> Self {
        if let Some(standing) = admitted.standing {
            let most = lock(&balance.0).paid + u128::from(standing.remaining);
            balance.set(Ceiling { limit: charge.limit, reading: 0, most });
        }
        Self {
            unit: unit.to_owned(),
            balance,
            limit: charge.limit,
            prepaid: charge.cost,
            drawn: 0.into(),
            is_forbidden: false.into(),
            is_over: false.into(),
        }
    }

    /// The stream has come to cost `total`.
    pub(super) fn reach(&self, total: u64) {
        if !self.is_over.load(Relaxed) {
            let drawn = total.saturating_sub(self.prepaid);
            let more = drawn.saturating_sub(self.drawn.swap(drawn, Relaxed));
            lock(&self.balance.0).drawn += u128::from(more);
        }
    }

    pub(super) fn remaining(&self, total: u64) -> Option<u64> {
        if self.is_forbidden.load(Relaxed) {
            return Some(0);
        }
        let sums = lock(&self.balance.0);
        let ceiling = sums.ceilings.iter().find(|ceiling| ceiling.limit == self.limit);
        let most = ceiling.filter(|_| !self.limit.is_unlimited())?.most;
        let others = sums.drawn - u128::from(self.drawn.load(Relaxed));
        let left = (most + u128::from(self.prepaid)).saturating_sub(others + u128::from(total));
        Some(left.try_into().unwrap_or(u64::MAX))
    }

    /// No reading can come between `spend`, which tells the store, and the note of it.
    pub(crate) fn pay(&self, amount: u64, spend: impl FnOnce()) {
        let mut sums = lock(&self.balance.0);
        spend();
        sums.paid += u128::from(amount);
    }

    /// Takes what is left from the reply of `peek`. With no standing, as in an outage, the old ceiling stays.
    pub(crate) fn ask(&self, peek: impl FnOnce() -> Reply<Outcome>) -> Reply<Outcome> {
        let mut sums = lock(&self.balance.0);
        sums.readings += 1;
        let (reading, paid, reply) = (sums.readings, sums.paid, peek());
        drop(sums);
        let (balance, limit) = (Arc::clone(&self.balance), self.limit);
        reply.map(move |reply| {
            if let Ok(Outcome { standing: Some(standing), .. }) = &reply {
                balance.set(Ceiling {
                    limit,
                    reading,
                    most: paid + u128::from(standing.remaining),
                });
            }
            reply
        })
    }

    pub(crate) fn set_forbidden(&self, is_forbidden: bool) {
        self.is_forbidden.store(is_forbidden, Relaxed);
    }

    pub(crate) fn stop(&self) {
        self.is_over.store(true, Relaxed);
    }

    /// The end of its charge has paid all that it drew beyond `paid`.
    pub(crate) fn close(&self, paid: u64) {
        self.stop();
        self.pay(self.drawn.load(Relaxed).saturating_sub(paid), || {});
    }
}
