//! Reading where callers stand, and what they have used in this period and the one before.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};
use std::time::SystemTime;

use tower_quota_core::ledger::OVERFLOW;
use tower_quota_core::{
    Adjust, Answer, Charge, Day, Micros, Outcome, Period, Reply, StoreError, TimeZone,
};

use super::Snapshot;
use super::known_caller::{KnownCaller, LimitSource};
use super::pages::{Cursor, Page};
use crate::config::{Allowance, Mode};
use crate::extension::Standing;
use crate::limiter::{Limiter, LimiterError};
use crate::matching::{Caller, Forbidden, Label, part_names};
use crate::orders::{Order, OrderEffect, OrderKind, system_time};
use crate::usage::{Account, Book, Note, Part, Profile, REFUSED, Sighting, USED, window_end};

/// How many callers are asked about at once.
const ASKED_AHEAD: usize = 500;

/// All that is known of one caller under one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The policy's name.
    pub policy: String,
    /// The policy's mode, as it may have been switched.
    pub mode: Mode,
    /// Who it is.
    pub caller: Label,
    /// What its plan or an override gives it, before grants. `None` if that depends on a plan which
    /// was neither given nor recorded; `standing` then assumes the policy's own limit.
    pub allowance: Option<Allowance>,
    /// Where `allowance` comes from.
    pub limit_source: LimitSource,
    /// Whether a request would be refused now. Spending does not make it so while `allowance` is unknown.
    pub is_refused: bool,
    /// `None` if it is unlimited and not metered. If it is banned or blocked, nothing remains.
    pub standing: Option<Standing>,
    /// Under `meter`, the period of `standing.used`, if that is of whole days or a fixed window.
    pub period: Option<Range<SystemTime>>,
    /// The same for `standing.previous`.
    pub previous_period: Option<Range<SystemTime>>,
    /// The ledger's days that `standing.used` is the sum of, if it is from the ledger.
    pub days: Option<RangeInclusive<Day>>,
    /// The same for `standing.previous`.
    pub previous_days: Option<RangeInclusive<Day>>,
    /// How often the policy has refused it in this period, or today if the period is shorter or a lifetime. `None`
    /// unless the policy has `label` or `meter`.
    pub refusals: Option<u64>,
    /// Its grants, override and bans. [`Limiter::usage`] adds the policy's switch.
    pub orders: Vec<Order>,
    /// Whether the store has anything on it. If not, it has never been seen, or not since its quota refilled.
    pub is_seen: bool,
}

/// A caller whose counter has been asked for.
struct Asked {
    found: KnownCaller,
    effect: OrderEffect,
    /// The charge whose standing is reported.
    charge: Charge,
    outcome: Reply<Outcome>,
}

impl Limiter {
    /// Where a caller stands, spending nothing. `None` if it is unlimited and not metered.
    pub async fn status(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<Option<Standing>, LimiterError> {
        Ok(self.usage(policy, caller).await?.standing)
    }

    /// A caller's standing, refusals and orders. If `caller` has no limit of its own, the one that the app last gave it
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

    /// The usage of every caller of a policy with `label` or `meter`, in no order. For very many, read it
    /// [in pages](Self::usage_page).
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
            page.rows.extend((is_recent || has_spent).then_some(usage));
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

    /// Forgets a caller's spending and offences and lifts its block, whichever plan it is on. Its next window goes by the
    /// billing day and the time zone as they are then. Its orders stay, and so does its usage in the ledger.
    pub async fn reset(&self, policy: &str, caller: impl Into<Caller>) -> Result<(), LimiterError> {
        let snapshot = Snapshot::of(self);
        let found = snapshot.look_up(policy, &caller.into()).await?;
        let (charge, policy) = (found.charge, &snapshot.policies[found.charge.policy]);
        for reset in snapshot.charge_for_each_period(&found) {
            snapshot.counters.adjust(&reset, Adjust::Reset).await?;
        }
        snapshot.orders.free_grants_from_their_window(&charge).await?;
        // The period now ends where the next window will.
        if let (Some(book), Some(note)) = (snapshot.books.of(policy.index), &found.note) {
            let Asked { charge, outcome, .. } = snapshot.ask(found.clone());
            let sighting = snapshot.as_now(&found, &charge, &outcome.await?);
            snapshot.books.keeper.add(book, &sighting, REFUSED, 0, || note.profile());
            snapshot.books.keeper.catch_up(charge.key).await;
        }
        Ok(())
    }

    /// Lifts the block that `block_for` has put on a caller, forgets its offences, and keeps its spending. If that still leaves no
    /// room, its next request starts a new block. Returns whether it was blocked.
    pub async fn unblock(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<bool, LimiterError> {
        let snapshot = Snapshot::of(self);
        let found = snapshot.look_up(policy, &caller.into()).await?;
        let mut was_blocked = false;
        for charge in snapshot.charge_for_each_period(&found).filter(|charge| !charge.is_slot()) {
            // Only a block refuses a request that costs nothing.
            let before = snapshot.counters.peek(&charge).await?;
            if before.verdict.is_refusal() || before.offences > 0 {
                snapshot.counters.adjust(&charge, Adjust::Unblock).await?;
                let after = snapshot.counters.peek(&charge).await?;
                was_blocked |= before.verdict.is_refusal() && !after.verdict.is_refusal();
            }
        }
        Ok(was_blocked)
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

    /// Each costs nothing.
    fn charge_for_each_period(&self, found: &KnownCaller) -> impl Iterator<Item = Charge> {
        let (Charge { policy, key, limit, .. }, billing) =
            (found.charge, found.charge.billing_date());
        let own = found.allowance.limit().unwrap_or(limit);
        self.one_limit_per_period(&self.policies[policy], Some(own)).into_iter().map(move |limit| {
            let mut charge = Charge::new(policy, key, limit, 0);
            charge.set_billing_date(billing);
            charge
        })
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
    fn ask(&self, found: KnownCaller) -> Asked {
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
    fn as_now(&self, found: &KnownCaller, charge: &Charge, outcome: &Outcome) -> Sighting {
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
            false => {
                let (length, now) = (sighting.period.length(), sighting.now);
                if let Some(end) =
                    sighting.ends.filter(|_| book.is_metered && sighting.period != Period::Lifetime)
                {
                    usage.set_periods([end - length - length, end - length, end]);
                }
                let today =
                    book.zone.day(now - if length > Micros::DAY { length } else { Micros::ZERO });
                usage.refusals = Some(account.sum(REFUSED, &(today..Day(u32::MAX))));
                today
            }
        };
        Ok((usage, account.is_seen_since(since)))
    }
}

impl Usage {
    /// Of a caller who has these bans everywhere, and a key under no policy.
    pub(super) fn banned(orders: Vec<Order>) -> Option<Self> {
        Some(Self {
            policy: Order::EVERYWHERE.to_owned(),
            mode: Mode::Enforce,
            caller: orders.first()?.caller.clone(),
            allowance: Some(Allowance::Unlimited),
            limit_source: LimitSource::Policy,
            is_refused: true,
            standing: None,
            period: None,
            previous_period: None,
            days: None,
            previous_days: None,
            refusals: None,
            orders,
            is_seen: true,
        })
    }

    fn add_bans(&mut self, bans: Vec<Order>) {
        if !bans.is_empty() {
            self.forbid();
        }
        self.orders.extend(bans);
    }

    fn forbid(&mut self) {
        self.is_refused = true;
        if let Some(standing) = &mut self.standing {
            (standing.remaining, standing.retry_after) = (0, None);
        }
    }

    /// Fills in what the ledger has for a period of whole days, and returns the first day that this covers.
    fn read_periods(&mut self, book: &Book, account: &Account, sighting: &Sighting) -> Day {
        let zone: &TimeZone = &book.zone;
        let now = || Note::new(zone, sighting, &Profile::default());
        let note = match &account.note {
            Some(note) if sighting.now < note.end.time => note.clone(),
            Some(note) => note.followed_by(&now()),
            None => now(),
        };
        let [before, start, end] = [note.before(zone), note.start, note.end];
        let days = [before.day..start.day, start.day..end.day];
        self.refusals = Some(account.sum(REFUSED, &days[1]));
        if !book.is_metered {
            return start.day;
        }
        self.set_periods([before.time, start.time, end.time]);
        if let Some(standing) = &mut self.standing {
            [standing.previous, standing.used] =
                days.each_ref().map(|days| account.sum(USED, days));
        }
        [self.previous_days, self.days] =
            days.map(|days| Some(days.start..=Day(days.end.0.saturating_sub(1))));
        before.day
    }

    fn set_periods(&mut self, times: [Micros; 3]) {
        let [before, start, end] = times.map(system_time);
        (self.previous_period, self.period) = (Some(before..start), Some(start..end));
    }
}
