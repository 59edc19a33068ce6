//! The step as a store sees it.

use super::Stepper;
use crate::change::{Adjust, End};
use crate::charge::{Charge, Outcome, Receipt, Verdict};
use crate::rule::Rule;
use crate::state::State;
use crate::tally::Seen;
use crate::time::Now;

/// One charge applied to one key's [`State`] at one moment.
///
/// To decide a request, lock the state of each charge and [`judge`](Step::judge) them all. If none
/// is [`refusing`](crate::refusing), [`commit`](Step::commit) those that were admitted;
/// [`decline`](Step::decline) every other.
#[derive(Debug)]
pub struct Step<'a>(Stepper<'a>);

impl<'a> Step<'a> {
    /// `rule` is that of the charge's policy.
    pub fn new(state: &'a mut State, rule: &'a Rule, charge: &'a Charge, now: Now) -> Self {
        Self(Stepper::new(state, rule, charge, now))
    }

    /// What this policy says. It spends nothing.
    pub fn judge(&mut self) -> Verdict {
        self.0.judge()
    }

    /// Spends the charge, which was judged to be admitted.
    pub fn commit(&mut self, verdict: Verdict) -> Outcome {
        self.0.commit(verdict)
    }

    /// The outcome of a charge that is not committed. A refusal that settled spending alone would
    /// have caused starts a block.
    pub fn decline(&mut self, verdict: Verdict) -> Outcome {
        self.0.decline(verdict)
    }

    /// The step for [`Counters::peek`](crate::Counters::peek).
    pub fn peek(&mut self) -> Outcome {
        self.0.peek()
    }

    /// The step for [`Counters::end`](crate::Counters::end).
    pub fn end(&mut self, receipt: Receipt, end: End) -> Outcome {
        self.0.end(receipt, end)
    }

    /// The step for [`Counters::adjust`](crate::Counters::adjust).
    pub fn adjust(&mut self, change: Adjust) {
        self.0.adjust(change);
    }

    /// Where the key stands now, for a remote store to [report](Rule::report).
    pub fn seen(&mut self) -> Seen {
        self.0.seen()
    }
}
