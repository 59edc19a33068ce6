//! Starting a block, which is longer for each offence that the key is remembered for.

use super::Stepper;
use crate::offences::Offences;
use crate::time::Micros;

impl<const SHAPE: u8> Stepper<'_, SHAPE> {
    /// Whether a refusal with this `wait` starts a block. One that never ends does not, since no grant could lift it.
    #[inline(always)]
    pub(super) fn starts_block(&mut self, wait: Micros) -> bool {
        self.rule.block_for > Micros::ZERO
            && !self.is_slot()
            && !wait.is_endless()
            && self.blocked_for() == Micros::ZERO
            && self.state.rare().is_none_or(|rare| rare.excused_until <= self.now.monotonic)
            && !self.fits_without_pending()
    }

    /// Returns its length.
    pub(super) fn start_block(&mut self, wait: Micros) -> Micros {
        let earlier = self.offences().count;
        // The block outlasts the wait, or a try between the two would start another.
        let length = self.rule.block_after(earlier).max(wait);
        let ends = self.now.monotonic + length;
        self.state.full_mut().blocked_until = ends;
        if self.rule.grows_blocks() {
            let (count, until) = (earlier.saturating_add(1), ends + self.rule.forget_after);
            self.state.set_offences(Offences { count, until });
        }
        length
    }

    /// The offences that count under this rule.
    #[inline(always)]
    pub(super) fn offences(&self) -> Offences {
        if !Self::IS_PLAIN && self.rule.grows_blocks() {
            self.state.offences(self.now.monotonic)
        } else {
            Offences::default()
        }
    }

    /// Takes in offences that were counted elsewhere.
    pub(super) fn add_offences(&mut self, reported: Offences) {
        let now = self.now.monotonic;
        self.state.set_offences(self.state.offences(now).or_more(reported.at(now)));
    }
}
