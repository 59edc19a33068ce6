//! Finding the caller whom support asks about.

use std::collections::HashSet;

use tower_quota_core::{Charge, KeyHash, Limit};

use super::Snapshot;
use crate::config::Allowance;
use crate::limiter::LimiterError;
use crate::matching::{Caller, Label};
use crate::policies::ActivePolicy;
use crate::usage::Note;

/// Where a caller's limit comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LimitSource {
    /// The policy's `limit`.
    Policy,
    /// One of its `plans`.
    Plan,
    /// Its `overrides`.
    File,
    /// The app, with [`Identity::with_limit`](crate::Identity::with_limit) or [`Caller::limit`].
    App,
    /// An [override](crate::Limiter::set_override) from support.
    Override,
}

/// A caller, with what the app gave and the store remembers put together.
#[derive(Clone)]
pub(super) struct KnownCaller {
    pub(super) label: Label,
    pub(super) charge: Charge,
    pub(super) allowance: Allowance,
    pub(super) source: LimitSource,
    pub(super) is_plan_known: bool,
    /// Its note in the policy's book, if it has one.
    pub(super) note: Option<Note>,
}

impl KnownCaller {
    /// A caller of whom only the key is known. It is taken to have the policy's own limit.
    pub(super) fn unknown(policy: &ActivePolicy, key: KeyHash) -> Self {
        Self {
            label: Label::default(),
            charge: Charge::new(
                policy.index,
                key,
                policy.limit,
                policy.definition.effective_cost(),
            ),
            allowance: policy.limit.into(),
            source: LimitSource::Policy,
            is_plan_known: true,
            note: None,
        }
    }

    pub(super) fn from_note(policy: &ActivePolicy, key: KeyHash, note: Option<Note>) -> Self {
        let mut found = Self::unknown(policy, key);
        let texts = note.as_ref().map(|note| found.recall(policy, note, &Caller::default()));
        Self { label: Label::of(policy, key, texts), note, ..found }
    }

    /// Takes from the note what `given` leaves out, and returns the texts of the note's label.
    fn recall(&mut self, policy: &ActivePolicy, note: &Note, given: &Caller) -> Vec<String> {
        let profile = note.profile();
        if !given.has_allowance() || profile.is_own && !given.has_own_limit() {
            let noted = profile.allowance.and_then(|allowance| policy.accepted(allowance));
            // What the file blocks now stays blocked, whatever the caller had.
            let noted = noted.filter(|_| self.allowance != Allowance::Blocked);
            self.source = match noted {
                Some(_) if profile.is_own => LimitSource::App,
                Some(_) if self.source != LimitSource::File => LimitSource::Plan,
                _ => self.source,
            };
            (self.allowance, self.is_plan_known) = (noted.unwrap_or(self.allowance), true);
            self.charge.limit = policy.charged_limit(self.allowance).unwrap_or(policy.limit);
        }
        if self.charge.billing_day == 0 {
            self.charge.billing_day = note.billing.day;
        }
        if self.charge.billing_month == 0 {
            self.charge.billing_month = note.billing.month;
        }
        profile.texts
    }
}

impl Snapshot {
    /// The caller as the app gives it, which is all that it takes to ban it or to lift an order.
    pub(super) fn as_given(
        &self,
        policy: &str,
        caller: &Caller,
    ) -> Result<KnownCaller, LimiterError> {
        let policy = self.matcher.find(policy)?;
        let caller = &*self.matcher.resolve(caller, policy);
        let account = self.matcher.account_of(caller, policy).map_err(LimiterError::Caller)?;
        let is_in_file = self.matcher.selectors[policy.index].overridden(&account.key).is_some();
        let is_plan_known =
            caller.has_allowance() || policy.definition.plans.is_empty() || is_in_file;
        let source = match caller.own_allowance().and_then(|own| policy.accepted(own)) {
            Some(own) if own == account.allowance => LimitSource::App,
            _ if is_in_file => LimitSource::File,
            _ if caller.has_plan_of(&policy.definition) => LimitSource::Plan,
            _ => LimitSource::Policy,
        };
        Ok(KnownCaller {
            label: caller
                .known()
                .map_or_else(|| self.label(policy, &account.key), |(_, label)| label.clone()),
            source,
            charge: account.charge,
            allowance: account.allowance,
            is_plan_known,
            note: None,
        })
    }

    pub(super) async fn look_up(
        &self,
        policy: &str,
        caller: &Caller,
    ) -> Result<KnownCaller, LimiterError> {
        let mut found = self.as_given(policy, caller)?;
        let policy = &self.policies[found.charge.policy];
        let caller = &*self.matcher.resolve(caller, policy);
        self.orders.load().await?;
        let is_listed = policy.definition.lists_callers();
        if !is_listed && caller.has_own_limit() {
            return Ok(found);
        }
        let (keeper, book, key) =
            (&self.books.keeper, self.books.with_notes(policy.index), found.charge.key);
        found.note = keeper.note(book, key).await?;
        // A caller may not have been seen since `meter` was turned on or off.
        let note = match found.note.clone() {
            None if is_listed => {
                keeper.note(&self.former_book(policy, !book.is_metered), key).await?
            }
            note => note,
        };
        if let Some(note) = note
            && (is_listed || !self.has_spent_since(&note, &found.charge).await)
        {
            found.recall(policy, &note, caller);
        }
        Ok(found)
    }

    /// A process notes callers only once the app has given some caller a limit of its own. So a caller who has spent
    /// under the file's limit since its note ran out no longer has one.
    async fn has_spent_since(&self, note: &Note, charge: &Charge) -> bool {
        let span = charge.limit.period().longest();
        note.end.time + span + span < self.shared.clock.now().utc
            && self
                .counters
                .peek(charge)
                .await
                .is_ok_and(|outcome| outcome.standing.is_some_and(|standing| standing.used > 0))
    }

    /// Each period has spending of its own.
    pub(super) fn one_limit_per_period(
        &self,
        policy: &ActivePolicy,
        first: Option<Limit>,
    ) -> Vec<Limit> {
        let (limits, mut periods) =
            (self.source.settings().policies[policy.index].limits(), HashSet::new());
        first.into_iter().chain(limits).filter(|limit| periods.insert(limit.period())).collect()
    }
}
