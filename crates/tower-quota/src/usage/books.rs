//! The seams at which the ledger hears who has called, who was refused, and what each request came to cost.

use std::sync::Arc;

use tower_quota_core::internal::QUARTER_HOUR;
use tower_quota_core::{Charge, Counters, Micros, Outcome, Standing};
use tower_quota_wire::REQUESTS;

use super::own_limits::OwnLimits;
use super::{Book, Bookkeeper, Profile, REFUSED, Sighting, USED};
use crate::config::Settings;
use crate::extension::Answered;
use crate::matching::{Account, Label, Selection};
use crate::policies::{ActivePolicy, Totals};

/// The books of one version of the policies.
pub(crate) struct Books {
    pub(crate) keeper: Arc<Bookkeeper>,
    books: Vec<(Arc<ActivePolicy>, Kept)>,
    /// Only for fingerprints.
    counters: Arc<dyn Counters>,
}

/// What the ledger has of one policy.
enum Kept {
    /// It has `meter` or `label`.
    Callers(Arc<Book>),
    OwnLimits(OwnLimits),
}

/// A request's accounts whose price is a running cost, each with what has been billed of it.
#[derive(Default)]
pub(crate) struct Streams(Vec<(Account, u64)>);

impl Streams {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Books {
    pub(crate) fn open(
        keeper: Arc<Bookkeeper>,
        settings: &Settings,
        policies: &[Arc<ActivePolicy>],
        counters: Arc<dyn Counters>,
    ) -> Self {
        let with_book = |policy: &Arc<ActivePolicy>| {
            let kept = match &policy.definition {
                listed if listed.lists_callers() => Kept::Callers(Arc::new(Book::new(
                    &keeper,
                    settings,
                    policy,
                    listed.is_metered(),
                ))),
                _ => Kept::OwnLimits(OwnLimits::new(&keeper, settings, policy)),
            };
            (Arc::clone(policy), kept)
        };
        let books = Self { books: policies.iter().map(with_book).collect(), keeper, counters };
        books
            .keeper
            .open((0..policies.len()).filter_map(|policy| books.of(policy).cloned()).collect());
        books
    }

    /// The book of a policy that lists its callers.
    pub(crate) fn of(&self, policy: usize) -> Option<&Arc<Book>> {
        match &self.books[policy].1 {
            Kept::Callers(book) => Some(book),
            Kept::OwnLimits(_) => None,
        }
    }

    /// The book in which a caller of the policy may have a note.
    pub(crate) fn with_notes(&self, policy: usize) -> &Book {
        let (Kept::Callers(book) | Kept::OwnLimits(OwnLimits { book, .. })) = &self.books[policy].1;
        book
    }

    /// Counts the refusals of a decided request, and lists the callers of an admitted one.
    pub(crate) fn decided(&self, selection: &Selection, outcomes: &[Outcome], is_admitted: bool) {
        for account in &selection.accounts {
            if selection
                .decided(account, outcomes)
                .1
                .is_some_and(|outcome| outcome.verdict.is_refusal())
            {
                self.add(selection, outcomes, account, REFUSED, 1);
            // A flood that another policy refuses must not fill the list. A metered caller is listed with its price.
            } else if is_admitted && !self.with_notes(account.charge.policy).is_metered {
                self.add(selection, outcomes, account, USED, 0);
            }
        }
    }

    /// Counts a request that was refused before the store was asked.
    pub(crate) fn forbidden(&self, selection: &Selection, account: &Account) {
        self.add(selection, &[], account, REFUSED, 1);
    }

    /// Bills what a response settles, and returns what stays open. An account in `moved` takes the place of
    /// the one that the request was decided under.
    pub(crate) fn answered(
        &self,
        selection: &Selection,
        outcomes: &[Outcome],
        moved: &[Account],
        answer: Answered<'_>,
    ) -> Streams {
        let mut streams = Vec::new();
        let is_billed = |policy: &ActivePolicy| {
            let is_failed_transfer =
                answer.status >= 400 && policy.definition.count_bytes.is_some();
            answer.status != 401 && !is_failed_transfer && (answer.concerns)(policy.index)
        };
        for (account, policy) in self.metered(selection).filter(|(_, policy)| is_billed(policy)) {
            let account =
                moved.iter().find(|other| other.charge.policy == policy.index).unwrap_or(account);
            let price = match answer.price(policy, &account.charge) {
                _ if !policy.counts(answer.status) => 0,
                _ if answer.streams(policy) => {
                    streams.push((account.clone(), 0));
                    continue;
                }
                Some(price) => price,
                // A failed request has used none of a unit that is the app's own, unless the app says so.
                None if answer.status >= 400 && policy.unit != REQUESTS => continue,
                None => account.charge.cost,
            };
            self.add(selection, outcomes, account, USED, price);
        }
        Streams(streams)
    }

    /// Bills what the running costs have grown by.
    pub(crate) fn streamed(
        &self,
        selection: &Selection,
        outcomes: &[Outcome],
        streams: &mut Streams,
        totals: &Totals,
    ) {
        for (account, billed) in &mut streams.0 {
            let total =
                totals.price(&self.books[account.charge.policy].0, &account.charge).unwrap_or(0);
            self.add(selection, outcomes, account, USED, total.saturating_sub(*billed));
            *billed = total.max(*billed);
        }
    }

    /// Bills the `bytes` that a request's body has had beyond its charge.
    pub(crate) fn uploaded(&self, selection: &Selection, outcomes: &[Outcome], bytes: u64) {
        for (account, _) in
            self.metered(selection).filter(|(_, policy)| policy.counts_request_bytes())
        {
            self.add(selection, outcomes, account, USED, bytes);
        }
    }

    /// Bills a request that has had no response. With no `price`, it costs what it was charged.
    pub(crate) fn settled(
        &self,
        selection: &Selection,
        outcomes: &[Outcome],
        price: impl Fn(&Charge) -> Option<u64>,
    ) {
        for (account, _) in self.metered(selection) {
            self.add(
                selection,
                outcomes,
                account,
                USED,
                price(&account.charge).unwrap_or(account.charge.cost),
            );
        }
    }

    fn metered<'a>(
        &'a self,
        selection: &'a Selection,
    ) -> impl Iterator<Item = (&'a Account, &'a ActivePolicy)> {
        selection.accounts.iter().filter_map(|account| match &self.books[account.charge.policy] {
            (policy, Kept::Callers(book)) if book.is_metered => Some((account, &**policy)),
            _ => None,
        })
    }

    /// Adds to a column of the ledger, under the limit and in the window that the request was decided in.
    fn add(
        &self,
        selection: &Selection,
        outcomes: &[Outcome],
        account: &Account,
        column: u32,
        amount: u64,
    ) {
        let (policy, kept) = &self.books[account.charge.policy];
        if matches!(kept, Kept::OwnLimits(_)) && !account.is_noted {
            return;
        }
        let (charge, outcome) = selection.decided(account, outcomes);
        let sighting = Sighting {
            key: account.charge.key,
            now: self.keeper.clock.now().utc,
            allowance: account.allowance,
            period: charge.limit.period(),
            billing: charge.billing_date(),
            ends: outcome.and_then(|outcome| window_end(charge, outcome.standing.as_ref()?)),
        };
        let profile = || Profile {
            texts: Label::texts(policy, &account.key, &*self.counters),
            allowance: Some(account.allowance)
                .filter(|allowance| account.is_own || *allowance != policy.limit.into()),
            is_own: account.is_own,
        };
        match kept {
            Kept::Callers(book) => self.keeper.add(book, &sighting, column, amount, profile),
            Kept::OwnLimits(limits) => limits.note(&self.keeper, &sighting, profile),
        }
    }
}

/// The end of a fixed window, which identifies it. A copy of a remote store's is off by a moment.
#[inline]
pub(crate) fn window_end(charge: &Charge, standing: &Standing) -> Option<Micros> {
    let period = charge.limit.period();
    let step = if period.needs_calendar() { QUARTER_HOUR } else { period.length() };
    (standing.ends > Micros::ZERO).then(|| standing.ends.nearest(step))
}
