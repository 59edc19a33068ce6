//! Reading where callers stand, and what they have used in this period and the one before.

use std::collections::VecDeque;

use tower_quota_core::ledger::OVERFLOW;
use tower_quota_core::{Answer, Charge, Day, Micros, Outcome, Reply, StoreError};

use super::known_caller::{KnownCaller, LimitSource};
use super::pages::{Cursor, Page};
use super::{Snapshot, Usage};
use crate::extension::Standing;
use crate::limiter::{Limiter, LimiterError};
use crate::matching::{Caller, Forbidden, part_names};
use crate::orders::{OrderEffect, OrderKind};
use crate::usage::{Account, Book, Note, Part, Sighting, window_end};

/// How many callers are asked about at once.
const ASKED_AHEAD: usize = 500;

/// A caller whose counter has been asked for.
pub(super) struct Asked {
    found: KnownCaller,
    effect: OrderEffect,
    /// The charge whose standing is reported.
    pub(super) charge: Charge,
    pub(super) outcome: Reply<Outcome>,
}

impl Limiter {
    /// Where a caller stands, spending nothing. `None` if it is unlimited and not metered.
    ///
    /// For a metered period of whole days, `used` and `previous` come from the ledger. For a shorter period, a lifetime
    /// or a policy with no `meter`, they come from the limit's counter. `remaining` always does, so after a
    /// [`reset`](Self::reset) or a 401 the two need not add up to the limit. The ledger's days follow a new time zone at
    /// once, so the hours by which it differs count in the period next to their window.
    pub async fn status(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<Option<Standing>, LimiterError> {
        Ok(self.usage(policy, caller).await?.standing)
    }

    /// A caller's [standing](Self::status), refusals and orders. If `caller` has no limit of its own, the one that the app last gave it
    /// counts. Under a policy with `label` or `meter`, the same holds for its plan and its billing day.
    pub async fn usage(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<Usage, LimiterError> {
        let (caller, snapshot) = (caller.into(), Snapshot::switched(self).await?);
        let found = snapshot.matcher.find(policy)?;
        let values = snapshot.matcher.resolve(&caller, found).named_texts(part_names(found));
        snapshot.usage(policy, &caller, &values).await
    }

    /// The usage of every caller of a policy with `label` or `meter` who was seen in this period or, under `meter`, the last, in no
    /// order. For very many, read it [in pages](Self::usage_page).
    ///
    /// Under limits of whole days, a caller's periods follow each other with no overlap and no gap, and `reset` starts
    /// none. A period is final once its last day has ended in the policy's time zone.
    pub async fn all_usage(&self, policy: &str) -> Result<Vec<Usage>, LimiterError> {
        let (mut all, mut next) = (Vec::new(), Some(Cursor::default()));
        while let Some(cursor) = next {
            let mut page = self.usage_page(policy, cursor).await?;
            all.append(&mut page.rows);
            next = page.next;
        }
        Ok(all)
    }

    /// One page of [`all_usage`](Self::all_usage).
    pub async fn usage_page(
        &self,
        policy: &str,
        cursor: Cursor,
    ) -> Result<Page<Usage>, LimiterError> {
        let snapshot = Snapshot::switched(self).await?;
        let policy = snapshot.matcher.find(policy)?;
        let book = snapshot
            .books
            .of(policy.index)
            .ok_or_else(|| LimiterError::NotListed(policy.name().to_owned()))?;
        let keeper = &snapshot.books.keeper;
        let usual = KnownCaller::unknown(policy, OVERFLOW).charge;
        let usual_days = snapshot.first_day(book, &usual, None)..Day(u32::MAX);
        let days = |part: &Part| {
            let notes = part
                .values()
                .map(|account| snapshot.first_day(book, &usual, account.note.as_ref()));
            notes.fold(usual_days.start, Day::min)..usual_days.end
        };
        let mut page = Page::at(cursor);
        let part: Vec<_> = keeper.part(book, cursor.shard(), days).await?.into_iter().collect();
        let mut unasked = part.iter().map(|(key, account)| {
            (snapshot.ask(KnownCaller::from_note(policy, *key, account.note.clone())), account)
        });
        // The store works on the next callers while one is reported.
        let mut asked: VecDeque<_> = unasked.by_ref().take(ASKED_AHEAD).collect();
        while let Some((caller, account)) = asked.pop_front() {
            asked.extend(unasked.next());
            let (mut usage, is_recent) = snapshot.report(caller, account).await?;
            usage.add_bans(snapshot.bans_everywhere_of(&usage.caller.0));
            let has_spent = usage
                .standing
                .as_ref()
                .is_some_and(|standing| standing.used > 0 || standing.previous > 0);
            if is_recent || has_spent {
                page.rows.push(usage);
            }
        }
        if book.is_metered && cursor == Cursor::default() {
            let longest = policy
                .definition
                .limits()
                .map(|limit| snapshot.first_day(book, &Charge::new(0, OVERFLOW, limit, 0), None));
            page.warnings = keeper.losses(book, longest.fold(usual_days.start, Day::min)).await?;
        }
        Ok(page)
    }
}

impl Snapshot {
    /// `values` are all that is known of the caller, by name.
    pub(super) async fn usage(
        &self,
        policy: &str,
        caller: &Caller,
        values: &[(String, String)],
    ) -> Result<Usage, LimiterError> {
        let found = self.look_up(policy, caller).await?;
        let (mut account, key) = (Account::default(), found.charge.key);
        if let Some(book) = self.books.of(found.charge.policy) {
            let days = self.first_day(book, &found.charge, found.note.as_ref())..Day(u32::MAX);
            account = self.books.keeper.account(book, key, found.note.clone(), days).await?;
        }
        let (mut usage, _) = self.report(self.ask(found), &account).await?;
        usage.add_bans(self.bans_everywhere_of(values));
        usage.orders.extend(self.switch_of(policy));
        Ok(usage)
    }

    /// No report on this caller goes back further.
    fn first_day(&self, book: &Book, charge: &Charge, note: Option<&Note>) -> Day {
        let (now, period) = (self.utc(), charge.limit.period());
        let by_calendar = || {
            let start = |time| book.zone.window(period, charge.billing_date(), time).start;
            book.zone.day(start(start(now) - Micros(1)))
        };
        note.map_or_else(by_calendar, |note| note.at(&book.zone, now).before(&book.zone).day)
    }

    /// Asks the store at once. A banned caller is reported with the limit that it would have without the ban.
    pub(super) fn ask(&self, found: KnownCaller) -> Asked {
        let policy = &self.policies[found.charge.policy];
        let effect = self.orders.effect(found.charge, found.allowance);
        let charge = effect.charged.ok().flatten().unwrap_or_else(|| {
            let mut charge = found.charge;
            charge.limit = policy.charged_limit(effect.allowance).unwrap_or(charge.limit);
            charge
        });
        let outcome = match self.shedding.as_ref().and_then(|shedding| shedding.peek(policy.index))
        {
            Some(outcome) => Answer::Ready(Ok(outcome)),
            None if effect.charged == Ok(None) => Answer::Ready(Ok(Outcome::default())),
            None => self.counters.peek(&charge),
        };
        Asked { found, effect, charge, outcome }
    }

    /// The caller as a request would show it now.
    pub(super) fn as_now(
        &self,
        found: &KnownCaller,
        charge: &Charge,
        outcome: &Outcome,
    ) -> Sighting {
        Sighting {
            key: charge.key,
            now: self.utc(),
            allowance: found.allowance,
            period: charge.limit.period(),
            billing: charge.billing_date(),
            ends: outcome.standing.and_then(|standing| window_end(charge, &standing)),
        }
    }

    /// Also says whether the caller has been seen in the time that the report covers.
    async fn report(
        &self,
        Asked { found, effect, mut charge, outcome }: Asked,
        account: &Account,
    ) -> Result<(Usage, bool), StoreError> {
        let (policy, mut outcome) = (&self.policies[charge.policy], outcome.await?);
        let sighting = self.as_now(&found, &charge, &outcome);
        if effect.charged == Ok(None) && policy.definition.is_metered() {
            (charge.limit, outcome.standing) = (charge.limit.unlimited(), Some(<_>::default()));
        }
        let standing = Standing::of(policy.name(), &charge, &outcome);
        let is_overridden =
            effect.in_force.iter().any(|order| matches!(order.kind, OrderKind::Override(_)));
        let has_spent = |standing: &Standing| {
            standing.used > 0 || standing.previous > 0 || standing.retry_after.is_some()
        };
        let mut usage = Usage {
            is_seen: found.note.is_some() || standing.as_ref().is_some_and(has_spent),
            policy: policy.name().to_owned(),
            mode: policy.definition.mode,
            caller: found.label,
            limit_source: if is_overridden { LimitSource::Override } else { found.source },
            is_refused: outcome.verdict.is_refusal()
                && !policy.rule.shadow
                && (found.is_plan_known || is_overridden),
            allowance: (found.is_plan_known || is_overridden).then_some(effect.allowance),
            standing,
            period: None,
            previous_period: None,
            days: None,
            previous_days: None,
            refusals: None,
            orders: effect.in_force,
        };
        if effect.charged.is_err() {
            usage.forbid();
            let is_blocked = effect.charged == Err(Forbidden::Blocked);
            let depends_on_request = is_blocked
                && usage.limit_source == LimitSource::Policy
                && policy.definition.blocks_some_requests();
            usage.is_refused = policy.refuses_forbidden(is_blocked) && !depends_on_request;
        }
        let Some(book) = self.books.of(policy.index) else { return Ok((usage, false)) };
        let since = match sighting.period.is_dated() {
            true => usage.read_periods(book, account, &sighting),
            false => usage.read_refusals(book, account, &sighting),
        };
        Ok((usage, account.is_seen_since(since)))
    }
}
