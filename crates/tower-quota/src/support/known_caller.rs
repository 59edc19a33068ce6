//! Finding the caller whom support asks about.

use std::collections::HashSet;

use tower_quota_core::{Charge, KeyHash, Limit};

use super::Snapshot;
use crate::config::Allowance;
use crate::limiter::LimiterError;
use crate::matching::{Caller, Label};
use crate::policies::ActivePolicy;
use crate::usage::Note;

/// A caller, with what the app gave and the store remembers put together.
#[derive(Clone)]
pub(super) struct KnownCaller {
    pub(super) label: Label,
    pub(super) charge: Charge,
    pub(super) allowance: Allowance,
    pub(super) is_plan_known: bool,
    /// Its note in the policy's book.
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
        if !given.has_allowance() {
            let fits =
                |allowance: &Allowance| allowance.limit().is_none_or(|limit| policy.accepts(limit));
            (self.allowance, self.is_plan_known) =
                (profile.allowance.filter(fits).unwrap_or(self.allowance), true);
            self.charge.limit = policy.charged_limit(self.allowance).unwrap_or(policy.limit);
        }
        if self.charge.billing_day == 0 {
            self.charge.billing_day = note.billing_day;
        }
        profile.texts
    }
}

impl Snapshot {
    pub(super) async fn look_up(
        &self,
        policy: &str,
        caller: &Caller,
    ) -> Result<KnownCaller, LimiterError> {
        let policy = self.matcher.find(policy)?;
        let account = self.matcher.account_of(caller, policy).map_err(LimiterError::Caller)?;
        let is_plan_known = caller.has_allowance()
            || policy.definition.plans.is_empty()
            || self.matcher.selectors[policy.index].overridden(&account.key).is_some();
        let mut found = KnownCaller {
            label: self.label(policy, &account.key),
            charge: account.charge,
            allowance: account.allowance,
            is_plan_known,
            note: None,
        };
        self.orders.load().await?;
        let Some(book) = self.books.of(policy.index) else { return Ok(found) };
        let (keeper, key) = (&self.books.keeper, found.charge.key);
        found.note = keeper.note(book, key).await?;
        // A caller may not have been seen since `meter` was turned on or off.
        let note = match found.note.clone() {
            None => keeper.note(&self.former_book(policy, !book.is_metered), key).await?,
            note => note,
        };
        if let Some(note) = note {
            found.recall(policy, &note, caller);
        }
        Ok(found)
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
