//! Reading the ledger between two dates, a page at a time.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;
use std::sync::Arc;

use tower_quota_core::Day;
use tower_quota_core::ledger::SHARDS;

use super::Snapshot;
use crate::limiter::{Limiter, LimiterError};
use crate::matching::{Caller, Label};
use crate::policies::ActivePolicy;
use crate::usage::{Account, Book, UsageWarning};

/// Where a [`Page`] begins; the default is the first. It can travel as text, and never goes stale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor(u8);

/// About a 64th of a policy's callers. A page can be empty although more follow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page<T> {
    /// In no order. No caller is on two pages.
    pub rows: Vec<T>,
    /// `None` on the last page.
    pub next: Option<Cursor>,
    /// Those about the whole report are on its first page.
    pub warnings: Vec<UsageWarning>,
}

/// What one caller has used between two dates.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DailyUsage {
    /// Who it is.
    pub caller: Label,
    /// The sum of `days`.
    pub used: u64,
    /// Each day with usage, in order.
    pub days: Vec<(Day, u64)>,
}

impl Limiter {
    /// What each caller has used on `days`, which are dates in the policy's time zone.
    ///
    /// | A request | Adds to the ledger |
    /// |---|---|
    /// | Is served | Its final price, on the day on which that is known. A `RunningCost` is added each second |
    /// | Is dropped before its answer | What it was charged, or nothing under `count_bytes` |
    /// | Is refused, or its status is not in `count_statuses` | Nothing. A shadow policy adds what it would have refused |
    /// | Is answered with 401 | Nothing. The limit keeps its charge |
    /// | Fails, or is answered with 400 or above and no `Cost`, under a unit of your own | Nothing. The limit keeps its charge |
    ///
    /// Usage is kept for `store.keep_usage`, and for at least two of the policy's periods. A policy's own traffic removes
    /// its old days, so the ledger of one that is renamed or dropped stays as it is.
    ///
    /// ```
    /// # use tower_quota::{Cursor, Limiter};
    /// async fn january(limiter: &Limiter) -> Result<(), Box<dyn std::error::Error>> {
    ///     let (days, mut next) = ("2026-01-01".parse()?..="2026-01-31".parse()?, Some(Cursor::default()));
    ///     while let Some(cursor) = next {
    ///         let page = limiter.usage_between("monthly", days.clone(), cursor).await?;
    ///         page.warnings.iter().for_each(|warning| eprintln!("{warning}"));
    ///         page.rows.iter().for_each(|row| println!("{}: {}", row.caller, row.used));
    ///         next = page.next;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn usage_between(
        &self,
        policy: &str,
        days: RangeInclusive<Day>,
        cursor: Cursor,
    ) -> Result<Page<DailyUsage>, LimiterError> {
        let (snapshot, days) = (Snapshot::of(self), half_open(&days)?);
        let policy = snapshot.matcher.find(policy)?;
        let (book, keeper, mut page) =
            (snapshot.metered_book(policy).await?, &snapshot.books.keeper, Page::at(cursor));
        if cursor == Cursor::default() {
            page.warnings = keeper.warnings(&book, &days).await?;
            if !policy.definition.is_metered() {
                page.warnings.push(UsageWarning::NoLongerMetered);
            }
        }
        for (key, account) in keeper.part(&book, cursor.0, |_| days).await? {
            let texts = account.note.as_ref().map(|note| note.profile().texts);
            let row = DailyUsage::of(&account, Label::of(policy, key, texts));
            if row.used > 0 {
                page.rows.push(row);
            }
        }
        Ok(page)
    }

    /// What one caller has used on `days`.
    pub async fn usage_by_day(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        days: RangeInclusive<Day>,
    ) -> Result<DailyUsage, LimiterError> {
        let (snapshot, days) = (Snapshot::of(self), half_open(&days)?);
        let policy = snapshot.matcher.find(policy)?;
        let caller = snapshot.as_given(policy.name(), &caller.into())?;
        let (book, keeper, key) =
            (snapshot.metered_book(policy).await?, &snapshot.books.keeper, caller.charge.key);
        let account = keeper.account(&book, key, keeper.note(&book, key).await?, days).await?;
        Ok(DailyUsage::of(&account, caller.label))
    }

    /// Adds to the ledger what instances of release 0.2 have served beside this release, and returns how many
    /// units that is. Call it once, when the last of them has stopped and before the period ends. It takes at least a
    /// second and a half. Until then, give no `reset`, change no dates, and take no invoice from either release.
    ///
    /// It raises each caller's period to what its counter has, so choose a quiet moment. A busy caller can be short of
    /// a few seconds of usage. And a counter also has the estimates in flight, the leased shares, and the deploy's
    /// requests that the ledger does not bill.
    ///
    /// With a store file, call it in the process that holds the file: what a visitor adds is not saved.
    ///
    /// What 0.2 had counted before this release started needs no call. Each caller's totals of this period and the last
    /// go into the ledger by themselves, on those periods' first days.
    pub async fn import_usage(&self, policy: &str) -> Result<u64, LimiterError> {
        let snapshot = Snapshot::of(self);
        let book = snapshot.metered_book(snapshot.matcher.find(policy)?).await?;
        Ok(snapshot.books.keeper.import_again(&book).await?)
    }
}

impl Snapshot {
    /// Usage can still be read after `meter` has been turned off.
    async fn metered_book(&self, policy: &ActivePolicy) -> Result<Arc<Book>, LimiterError> {
        if let Some(book) = self.books.of(policy.index).cloned().filter(|book| book.is_metered) {
            return Ok(book);
        }
        let book = self.former_book(policy, true);
        match self.books.keeper.warnings(&book, &(Day(0)..Day(0))).await?.first() {
            Some(UsageWarning::BeforeFirstDay(None)) => {
                Err(LimiterError::NotMetered(policy.name().to_owned()))
            }
            _ => Ok(Arc::new(book)),
        }
    }
}

fn half_open(days: &RangeInclusive<Day>) -> Result<Range<Day>, LimiterError> {
    let (&first, &last) = (days.start(), days.end());
    if last < first {
        Err(LimiterError::Dates(first, last))
    } else {
        Ok(first..Day(last.0.saturating_add(1)))
    }
}

impl DailyUsage {
    fn of(account: &Account, caller: Label) -> Self {
        let days = account.used_by_day();
        Self { caller, used: days.iter().fold(0, |sum, day| sum.saturating_add(day.1)), days }
    }
}

impl<T> Page<T> {
    pub(super) fn at(Cursor(shard): Cursor) -> Self {
        Self {
            rows: Vec::new(),
            next: (shard + 1 < SHARDS).then_some(Cursor(shard + 1)),
            warnings: Vec::new(),
        }
    }
}

impl Cursor {
    pub(super) fn shard(self) -> u8 {
        self.0
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Cursor {
    type Err = LimiterError;

    fn from_str(text: &str) -> Result<Self, LimiterError> {
        text.parse().ok().filter(|&shard| shard < SHARDS).map(Self).ok_or(LimiterError::Cursor)
    }
}
