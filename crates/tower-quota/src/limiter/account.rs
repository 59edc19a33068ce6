//! What a request needs beyond its charges when a policy lists its callers or has events, when a
//! caller has no limit to be charged under, or when support has given orders.

use std::sync::atomic::Ordering::Relaxed;

use tower_quota_core::{Charge, Outcome, Reply, Standing};

use super::nested::Pass;
use super::refusal::{Forbidden, Refusal};
use super::select::KeyParts;
use crate::policy::Allowance;
use crate::usage::{REFUSED, USED};

/// One caller under one policy, before any order is applied.
#[derive(Clone)]
pub(super) struct Account {
    /// If the allowance is not charged, this has the policy's own limit.
    pub(super) charge: Charge,
    pub(super) allowance: Allowance,
    pub(super) is_charged: bool,
    pub(super) key: KeyParts<'static>,
}

impl Pass {
    /// Whether the request has to wait for the orders to load. One that is only under local or
    /// adaptive policies starts the load and does not wait.
    pub(super) fn waits_for_orders(&self) -> bool {
        let mut charges =
            self.charges.iter().chain(self.accounts.iter().map(|account| &account.charge));
        let is_remote = charges.any(|charge| {
            !self.active.rules[charge.policy].local
                && self.active.policies[charge.policy].shedder.is_none()
        });
        if !is_remote && !self.active.has_asked_for_orders.swap(true, Relaxed) {
            drop(self.active.lasting.records.load_orders());
        }
        is_remote
    }

    /// Applies grants and overrides to the charges, and refuses a caller who is banned or blocked.
    pub(super) fn follow_orders(&mut self) -> Result<(), Refusal> {
        let active = &*self.active;
        let mut asked: Vec<_> =
            self.charges.drain(..).map(|charge| (charge, charge.limit.into())).collect();
        let uncharged = self.accounts.iter().filter(|account| !account.is_charged);
        asked.extend(uncharged.map(|account| (account.charge, account.allowance)));
        asked.sort_by_key(|(charge, _)| charge.policy);
        for (charge, allowance) in asked {
            match active.charged_under_orders(charge, allowance) {
                Ok(charge) => self.charges.extend(charge),
                Err(why) => self.forbid(&charge, why)?,
            }
        }
        Ok(())
    }

    fn forbid(&self, charge: &Charge, why: Forbidden) -> Result<(), Refusal> {
        self.account(charge).inspect(|account| self.record(account, &[], REFUSED, 1));
        Refusal::forbidden(self, charge.policy, why).map_or(Ok(()), Err)
    }

    pub(super) fn account(&self, charge: &Charge) -> Option<&Account> {
        self.accounts.iter().find(|account| account.charge.policy == charge.policy)
    }

    /// Lists the callers and counts the refusals of a decided request. One that was `admitted` has
    /// its events when its charges end.
    #[cold]
    pub(super) fn note_decision(&self, outcomes: &[Outcome], admitted: bool) {
        for account in &self.accounts {
            let decided = self
                .charges
                .iter()
                .zip(outcomes)
                .find(|(charge, _)| charge.policy == account.charge.policy);
            match decided {
                Some((charge, outcome)) if outcome.verdict.is_refusal() => {
                    self.record(account, outcomes, REFUSED, 1);
                    self.active.raise_events(account, charge, outcome);
                }
                // A flood that another policy refuses must not fill the list. A metered caller is listed with its price.
                _ if admitted
                    && !self.active.policies[account.charge.policy].definition.is_metered() =>
                {
                    self.record(account, outcomes, USED, 0);
                }
                _ => {}
            }
        }
    }

    /// Raises the events of a charge whose request has come to cost `price`. `outcome` is that of its
    /// admission. Estimates can have been settled since then, so a refundable charge goes by the
    /// store's `newer` answer, which is passed on.
    #[cold]
    pub(super) fn note_price(
        &self,
        (charge, outcome): (&Charge, &Outcome),
        price: u64,
        newer: Option<Reply<Outcome>>,
    ) -> Option<Reply<Outcome>> {
        let Some(account) = self.account(charge) else { return newer };
        if charge.refundable && self.active.rules[charge.policy].reports_pending {
            let newer = newer.unwrap_or_else(|| self.active.counters.peek(charge));
            return Some(self.active.raise_events_on(account, charge, newer));
        }
        let standing = outcome.standing.map(|standing| Standing {
            used: standing.used.saturating_add(price).saturating_sub(charge.cost),
            remaining: standing.remaining.saturating_add(charge.cost).saturating_sub(price),
            ..standing
        });
        self.active.raise_events(account, charge, &Outcome { standing, ..*outcome });
        newer
    }
}
