//! What a request without a `Cost` seems to cost.

use tower_quota_wire::Reported;

use super::quota::Fall;

#[derive(Clone, Copy, Debug)]
pub(super) struct Price {
    pub(super) units: u64,
    /// What it was before a refusal raised it. The refusal may have had another cause.
    before_refusal: Option<u64>,
    /// What an odd answer suggests. It counts once the next answer has not taken it back.
    doubted: u64,
}

impl Default for Price {
    fn default() -> Self {
        Self { units: 1, before_refusal: None, doubted: 0 }
    }
}

impl Price {
    pub(super) fn doubt(&mut self, fall: Option<Fall>) {
        self.doubted = fall.map_or(0, |fall| fall.least);
    }

    /// `fall` is how the quota has changed since the request left, if that is known.
    pub(super) fn learn(&mut self, report: &Reported, fall: Option<Fall>, refused: bool) {
        // A price of nothing holds only while the server states it.
        self.units = self.units.max(1);
        let (Some(remaining), known) = (report.remaining, self.units) else { return };
        if let Some(units) = report.cost {
            *self = Self { units, ..Self::default() };
        } else if refused && remaining >= known {
            self.before_refusal.get_or_insert(known);
            self.units = remaining.saturating_add(1);
        } else if !refused {
            // With nothing known before, a quota that is nearly full has lost only this request's price.
            let spent = report.limit.map(|limit| limit.saturating_sub(remaining));
            let first = spent.filter(|&spent| Some(spent.saturating_mul(10)) <= report.limit);
            // Refills hide part of a fall, so the estimate rises at once and sinks slowly.
            if let (Some(least), Some(_)) = (fall.map(|fall| fall.least).or(first), &report.unit) {
                let doubted = std::mem::take(&mut self.doubted);
                let is_taken_back = fall.is_some_and(|fall| fall.rise > doubted / 2);
                self.units =
                    least.max(known - known / 16).max(if is_taken_back { 0 } else { doubted });
            }
            if let (Some(before), Some(most)) =
                (self.before_refusal, fall.and_then(|fall| fall.most))
                && most.saturating_add(1) < self.units
            {
                self.units = most.max(before).min(self.units);
            }
        }
    }
}
