//! The memory store, with every decision shown to the tally.

use std::sync::{Arc, Mutex};

use tower_quota::store::{
    Adjust, Answer, Charge, Counters, End, KeyHash, KeyPart, Outcome, Receipt, Reply, Rule,
};
use tower_quota::{CountBytes, MemoryStore, Store};

use super::clock::lock;
use super::tally::Tally;

/// Around the store, or around its counters.
pub(super) struct Observed<T> {
    pub(super) inner: T,
    pub(super) tally: Arc<Mutex<Tally>>,
}

impl std::fmt::Debug for Observed<MemoryStore> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}

impl Store for Observed<MemoryStore> {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        Arc::new(Observed { inner: self.inner.open(rules), tally: Arc::clone(&self.tally) })
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn flush(&self) -> Reply<()> {
        self.inner.flush()
    }

    fn records(&self) -> Option<Arc<dyn tower_quota_core::Records>> {
        None
    }
}

impl Counters for Observed<Arc<dyn Counters>> {
    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        let (reply, mut tally) = (self.inner.admit(charges), lock(&self.tally));
        if !tally.is_unasked {
            return reply;
        }
        let (place, logged) = (tally.requests - 1, tally.current);
        for (index, charge) in charges.iter().enumerate() {
            let outcome = if let Answer::Ready(Ok(outcomes)) = &reply {
                outcomes[index]
            } else {
                Outcome::default()
            };
            let is_held_up = outcome.awaits_refunds && !tally.shadows[charge.policy];
            let mut whole = *charge;
            // The store charges for a response only afterwards, but the log knows its size.
            whole.cost = match tally.count_bytes[charge.policy] {
                Some(CountBytes::Response) => logged.sent,
                Some(CountBytes::Both) => logged.received.saturating_add(logged.sent),
                _ => charge.cost,
            };
            tally.callers.charge(
                &whole,
                place,
                logged,
                outcome.verdict.is_refusal() && !is_held_up,
            );
            if is_held_up {
                tally.held_up.push(*charge);
            }
        }
        if let Answer::Ready(_) = reply {
            return reply;
        }
        let (charges, tally) = (charges.to_vec(), Arc::clone(&self.tally));
        reply.map(move |reply| {
            let refused = charges
                .iter()
                .zip(reply.iter().flatten())
                .filter(|(_, outcome)| outcome.verdict.is_refusal());
            for (charge, _) in refused {
                lock(&tally).callers.refuse_later(charge);
            }
            reply
        })
    }

    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        lock(&self.tally).note_key(key);
        self.inner.hash(key)
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.inner.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.inner.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.inner.adjust(charge, change)
    }
}
