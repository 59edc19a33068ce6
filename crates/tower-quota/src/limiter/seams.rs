//! Where the optional parts attach to a request. No other file on its path calls them.
//!
//! | Seam | When | May | Part |
//! |---|---|---|---|
//! | `is_outdated`, `awaits_orders`, `banned_everywhere` | Around matching | Switch a mode, wait, or forbid | orders |
//! | `adjust` | Before the store | Change a limit, or forbid | orders |
//! | `enter`, `free_seats` | After the store, and at the response | Delay or shed | shedding |
//! | `decided`, `answered`, `streamed`, `uploaded`, `settled`, `ended` | After the decision, and at the end | Only watch | usage, events |
//!
//! An observer from outside the crate watches the whole decision, in [`observed`](super::observed).

use smallvec::SmallVec;
use tower_quota_core::{Answer, Charge, Outcome, Reply};

use super::admit::{Decided, ask_store, resolved};
use super::permit::Permit;
use super::state::{RequestState, Unannounced};
use crate::config::Allowance;
use crate::extension::Answered;
use crate::matching::{Account, Banned, Caller, Forbidden, Head};
use crate::policies::Totals;
use crate::response::Refusal;
use crate::shedding::route_of;
pub(super) use crate::shedding::{Arrivals, Seats};
pub(super) use crate::usage::Streams;

#[inline(never)]
pub(super) fn ask_through_seams(
    mut state: Unannounced,
    head: Option<&Head<'_>>,
) -> Answer<Decided> {
    let route = head.copied().filter(|_| state.compiled.shedding.is_some()).map_or(0, route_of);
    let (orders, selection) = (&state.compiled.orders, &state.selection);
    let may_change = selection.accounts.iter().any(|account| !account.is_charged)
        || selection.charges.iter().any(|charge| orders.may_concern(charge));
    if may_change && let Err(refusal) = state.adjust() {
        return Answer::Ready(Err(state.refuse(refusal)));
    }
    // Adaptive policies come last, so that a request which is refused anyway takes no seat.
    let own = &mut *state;
    if let Some(shedding) = &own.compiled.shedding {
        let mut charges = std::mem::take(&mut own.selection.charges);
        let has_seat = |policy| {
            own.outers().any(|outer| own.shares_limiter(outer) && outer.arrivals.has(policy))
        };
        own.arrivals = shedding.split_off(&mut charges, route, has_seat);
        own.selection.charges = charges;
    }
    let has_arrivals = !state.arrivals.is_empty();
    match ask_store(state) {
        Answer::Ready(Ok(permit)) if has_arrivals => enter(permit),
        Answer::Pending(decided) if has_arrivals => {
            Answer::Pending(Box::pin(async { resolved(enter(decided.await?)).await }))
        }
        answer => answer,
    }
}

impl RequestState {
    #[inline(always)]
    pub(super) fn may_be_adjusted(&self) -> bool {
        !self.compiled.orders.can_be_skipped()
    }

    /// Whether a mode has been switched since its version of the policies was made.
    pub(super) fn is_outdated(&self) -> bool {
        self.compiled.orders.has_other_switches()
    }

    pub(super) fn awaits_orders(&self) -> bool {
        self.compiled.orders.are_awaited_by(self.selection.asked())
    }

    pub(super) async fn load_orders(&self) {
        self.compiled.orders.load_or_go_without().await;
    }

    pub(super) fn banned_everywhere(&self, head: &Head<'_>) -> Option<Banned> {
        let blocklist = &self.compiled.orders.general().general.blocklist;
        if blocklist.is_empty() { None } else { self.compiled.matcher.banned(head, blocklist) }
    }

    /// The same for the caller of a check under the policy `name`.
    pub(super) fn caller_banned_everywhere(&self, name: &str, caller: &Caller) -> Option<Banned> {
        let (matcher, latest) = (&self.compiled.matcher, self.compiled.orders.general());
        let blocklist = &latest.general.blocklist;
        if blocklist.is_empty() {
            return None;
        }
        matcher.banned_caller(caller, matcher.find(name).ok()?, blocklist)
    }

    /// Applies grants and overrides to the charges, and refuses a caller who is banned or blocked.
    fn adjust(&mut self) -> Result<(), Refusal> {
        let (compiled, selection) = (&self.compiled, &mut self.selection);
        let charged = std::mem::take(&mut selection.charges);
        let mut asked: SmallVec<[_; 3]> =
            charged.iter().map(|&charge| (charge, charge.limit.into())).collect();
        let uncharged = selection.accounts.iter().filter(|account| !account.is_charged);
        asked.extend(uncharged.map(|account| (account.charge, account.allowance)));
        asked.sort_by_key(|(charge, _)| charge.policy);
        for (charge, allowance) in asked {
            match compiled.orders.adjust(charge, allowance) {
                Ok(charge) => selection.charges.extend(charge),
                Err(why) => {
                    if let Some(account) = selection.account(&charge) {
                        compiled.books.forbidden(selection, account);
                    }
                    if let Some(refusal) = compiled.responder.forbidden(charge.policy, why) {
                        return Err(refusal);
                    }
                }
            }
        }
        Ok(())
    }

    /// The charge that the account's caller would be given now, unless it is unlimited or forbidden.
    pub(super) fn adjusted(&self, account: &Account) -> Option<Charge> {
        self.compiled.orders.adjust(account.charge, account.allowance).ok()?
    }

    /// Why the caller of a charge is refused now, whatever it has spent.
    pub(super) fn forbidden(&self, charge: &Charge, allowance: Allowance) -> Option<Forbidden> {
        self.compiled.orders.adjust(*charge, allowance).err()
    }

    #[inline]
    pub(super) fn decided(&self, outcomes: &[Outcome], is_admitted: bool) {
        if !self.selection.accounts.is_empty() {
            self.compiled.books.decided(&self.selection, outcomes, is_admitted);
            self.compiled.events.decided(&self.selection, outcomes);
        }
    }

    /// The response has begun. `moved` are accounts to use in place of the request's own.
    pub(super) fn answered(
        &self,
        outcomes: &[Outcome],
        moved: &[Account],
        answer: Answered<'_>,
    ) -> Streams {
        self.compiled.books.answered(&self.selection, outcomes, moved, answer)
    }

    /// The running cost of the response has come to `totals`.
    pub(super) fn streamed(&self, outcomes: &[Outcome], streams: &mut Streams, totals: &Totals) {
        self.compiled.books.streamed(&self.selection, outcomes, streams, totals);
    }

    /// The request's body has had `bytes` more than it was charged for.
    pub(super) fn uploaded(&self, outcomes: &[Outcome], bytes: u64) {
        self.compiled.books.uploaded(&self.selection, outcomes, bytes);
    }

    /// The request is over with no response, at this price for each charge.
    pub(super) fn settled(&self, outcomes: &[Outcome], price: impl Fn(&Charge) -> Option<u64>) {
        self.compiled.books.settled(&self.selection, outcomes, price);
    }

    /// A charge has come to cost `price`. The store's `newer` answer is passed on.
    #[inline]
    pub(super) fn ended(
        &self,
        decided: (&Charge, &Outcome),
        price: u64,
        newer: Option<Reply<Outcome>>,
    ) -> Option<Reply<Outcome>> {
        match self.selection.account(decided.0) {
            Some(account) => self.compiled.events.settled(account, decided, price, newer),
            None => newer,
        }
    }
}

/// If the request is shed or gives up, dropping the permit refunds its charges.
fn enter(mut permit: Permit) -> Answer<Decided> {
    let Some(shedding) = &permit.state.compiled.shedding else { return Answer::Ready(Ok(permit)) };
    shedding.enter(&permit.state.arrivals).map(move |entered| match entered {
        Ok(seats) => {
            permit.extras().seats = seats;
            Ok(permit)
        }
        Err(policy) => Err(permit.state.refuse(permit.state.compiled.responder.overloaded(policy))),
    })
}

impl Permit {
    pub(super) fn free_seats(&mut self, status: u16) {
        if let Some(extras) = &mut self.extras {
            for seat in extras.seats.drain(..) {
                seat.finish(status);
            }
        }
    }
}
