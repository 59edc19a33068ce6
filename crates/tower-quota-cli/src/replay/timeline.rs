//! The traffic over time, for the chart.

use tower_quota::store::Micros;

const MOST_BINS: usize = 240;
/// Each widening, which leads from a second through a minute and an hour to a week.
const BIN_STEPS: [u64; 10] = [5, 3, 4, 5, 3, 4, 3, 2, 4, 7];

/// Requests and refusals in bins that widen as the logs go on.
#[derive(Default)]
pub(super) struct Timeline {
    pub(super) start: u64,
    pub(super) width: u64,
    /// The requests in each, and the refused ones among them.
    pub(super) bins: Vec<(u64, u64)>,
    widenings: usize,
}

impl Timeline {
    pub(super) fn bin(&mut self, time: Micros) -> &mut (u64, u64) {
        let second = time.0 / Micros::SECOND.0;
        if self.bins.is_empty() {
            (self.start, self.width) = (second, 1);
        }
        while second.saturating_sub(self.start) / self.width >= MOST_BINS as u64 {
            let width = self.width * BIN_STEPS.get(self.widenings).unwrap_or(&2);
            let (start, old) = (self.start - self.start % width, std::mem::take(&mut self.bins));
            for (at, (requests, refused)) in (self.start..).step_by(self.width as usize).zip(old) {
                let index = ((at - start) / width) as usize;
                self.bins.resize(index + 1, (0, 0));
                self.bins[index].0 += requests;
                self.bins[index].1 += refused;
            }
            (self.start, self.width, self.widenings) = (start, width, self.widenings + 1);
        }
        let index = (second.saturating_sub(self.start) / self.width) as usize;
        self.bins.resize(self.bins.len().max(index + 1), (0, 0));
        &mut self.bins[index]
    }
}
