//! What a request has come to cost, and the price that this gives under a policy.

use tower_quota_core::{Charge, Cost};

use super::ActivePolicy;

/// The bytes that make up the price under a policy that counts responses.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    /// The charges are for bytes of the request's body. Any further ones pay as they arrive.
    pub(crate) has_upload: bool,
    pub(crate) sent: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Totals {
    /// What the app says. A price here takes the place of the bytes.
    pub(crate) cost: Cost,
    /// Present if a policy counts the response's bytes.
    pub(crate) transfer: Option<Transfer>,
}

impl Totals {
    /// The final price of `charge`, if these give one.
    pub(crate) fn price(&self, policy: &ActivePolicy, charge: &Charge) -> Option<u64> {
        self.cost.get(&policy.unit).or_else(|| {
            let transfer = self.transfer.filter(|_| policy.counts_response_bytes())?;
            // With no upload, the charge is only the byte that refuses a caller who has none left.
            let is_upload = policy.counts_request_bytes() && transfer.has_upload;
            Some(transfer.sent.saturating_add(if is_upload { charge.cost } else { 0 }))
        })
    }

    pub(crate) fn have_price_for(&self, policy: &ActivePolicy) -> bool {
        self.cost.get(&policy.unit).is_some()
            || self.transfer.is_some() && policy.counts_response_bytes()
    }

    /// Takes in `later`, whose figures replace those in the same units.
    pub(crate) fn updated_by(mut self, later: &Self) -> Self {
        for (unit, total) in later.cost.iter() {
            self.cost = self.cost.with(unit.to_owned(), total);
        }
        Self { transfer: later.transfer.or(self.transfer), ..self }
    }
}
