//! Telling the [ledger](crate::usage) who has called, who was refused, and what each request came to cost.

use http::{Response, StatusCode};
use tower_quota_core::{Charge, Cost, Micros, Outcome, Standing};
use tower_quota_wire::{REQUESTS, effective_status};

use super::account::Account;
use super::active::ActivePolicies;
use super::nested::Pass;
use crate::extension::RunningCost;
use crate::usage::{Profile, Sighting, USED};

/// What a request has yet to be billed for.
#[derive(Default)]
pub(super) enum Unbilled {
    #[default]
    Nothing,
    Everything,
    /// Its running cost under some of its accounts, each with what has been billed of it.
    Streams(Vec<(Account, u64)>),
}

impl Unbilled {
    /// Bills what a response settles. A running cost stays open. An account in `moved` takes the place of
    /// the one that the request was decided under.
    #[cold]
    pub(super) fn bill_response<B>(
        &mut self,
        pass: &Pass,
        outcomes: &[Outcome],
        moved: &[Account],
        response: &Response<B>,
    ) {
        let status = effective_status(response.status(), response.headers());
        let running = response.extensions().get::<RunningCost>().map(RunningCost::total);
        let (cost, mut streams) = (response.extensions().get::<Cost>(), Vec::new());
        for account in pass.metered().filter(|_| status != 401) {
            let is_same_policy = |other: &&Account| other.charge.policy == account.charge.policy;
            let account = moved.iter().find(is_same_policy).unwrap_or(account);
            let policy = &pass.active.policies[account.charge.policy];
            let price = match cost.and_then(|cost| cost.get(&policy.unit)) {
                _ if !policy.counts(|| status) => 0,
                _ if running.as_ref().is_some_and(|total| total.get(&policy.unit).is_some()) => {
                    streams.push((account.clone(), 0));
                    continue;
                }
                Some(price) => price,
                // A failed request has used none of a unit that is the app's own, unless the app says so.
                None if status >= 400 && policy.unit != REQUESTS => continue,
                None => account.charge.cost,
            };
            pass.bill(account, outcomes, price);
        }
        *self = if streams.is_empty() { Self::Nothing } else { Self::Streams(streams) };
    }

    pub(super) fn bill_failure(&mut self, pass: &Pass, outcomes: &[Outcome]) {
        if let Self::Everything = self {
            let mut failure = Response::new(());
            *failure.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            self.bill_response(pass, outcomes, &[], &failure);
        }
    }

    /// Bills what the running costs have grown by.
    pub(super) fn bill_streams(&mut self, pass: &Pass, outcomes: &[Outcome], total: &Cost) {
        let Self::Streams(streams) = self else { return };
        for (account, billed) in streams {
            let total = total.get(&pass.active.policies[account.charge.policy].unit).unwrap_or(0);
            pass.bill(account, outcomes, total.saturating_sub(*billed));
            *billed = total.max(*billed);
        }
    }

    /// Bills all that is left. A request that has no `price` in a unit costs what it was charged.
    #[inline]
    pub(super) fn bill_rest(
        &mut self,
        pass: &Pass,
        outcomes: &[Outcome],
        price: impl Fn(&str) -> Option<u64>,
    ) {
        if let Self::Everything = std::mem::take(self) {
            for account in pass.metered() {
                let price = price(&pass.active.policies[account.charge.policy].unit);
                pass.bill(account, outcomes, price.unwrap_or(account.charge.cost));
            }
        }
    }
}

impl Pass {
    pub(super) fn metered(&self) -> impl Iterator<Item = &Account> {
        let is_metered = |account: &Account| {
            self.active.policies[account.charge.policy]
                .book
                .as_ref()
                .is_some_and(|book| book.is_metered)
        };
        self.accounts.iter().filter(move |account| is_metered(account))
    }

    /// Adds to a column of the ledger, under the limit and in the window that the request was decided in.
    pub(super) fn record(&self, account: &Account, outcomes: &[Outcome], column: u32, amount: u64) {
        let index = self.charges.iter().position(|charge| charge.policy == account.charge.policy);
        let charge = index.map_or(&account.charge, |index| &self.charges[index]);
        let standing = index.and_then(|index| outcomes.get(index)?.standing.as_ref());
        let policy = &self.active.policies[charge.policy];
        let Some(book) = &policy.book else { return };
        let sighting = self.active.sighting(account, charge, standing);
        self.active
            .lasting
            .bookkeeper
            .add(book, &sighting, column, amount, || self.active.profile(account));
    }

    fn bill(&self, account: &Account, outcomes: &[Outcome], price: u64) {
        self.record(account, outcomes, USED, price);
    }
}

impl ActivePolicies {
    /// `charge` is the account's own, under its orders.
    #[inline]
    pub(super) fn sighting(
        &self,
        account: &Account,
        charge: &Charge,
        standing: Option<&Standing>,
    ) -> Sighting {
        Sighting {
            key: account.charge.key,
            now: self.lasting.clock.now().utc,
            allowance: account.allowance,
            period: charge.limit.period(),
            billing_day: charge.billing_day,
            ends: standing.and_then(|standing| window_end(charge, standing)),
        }
    }

    pub(super) fn profile(&self, account: &Account) -> Profile {
        let policy = &self.policies[account.charge.policy];
        Profile {
            texts: self.label_texts(policy, &account.key),
            allowance: Some(account.allowance)
                .filter(|allowance| *allowance != policy.limit.into()),
        }
    }
}

/// The end of a fixed window, which identifies it. A copy of a remote store's is off by a moment.
#[inline]
pub(super) fn window_end(charge: &Charge, standing: &Standing) -> Option<Micros> {
    let period = charge.limit.period();
    let step = if period.is_dated() { Micros::QUARTER_HOUR } else { period.length() };
    (standing.ends > Micros::ZERO).then(|| standing.ends.nearest(step))
}
