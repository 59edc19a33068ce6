//! The dates of a key's metered days, weeks or months. They are stored, because a change of billing
//! day or time zone takes them off the calendar.

use crate::time::Micros;

/// The step in which dates are kept. Every time zone is whole quarters of an hour from UTC.
pub const QUARTER_HOUR: Micros = Micros::from_seconds(900);

/// When the previous window began, when this one began, and when it ends. The default is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dates(pub(crate) [u32; 3]);

impl Dates {
    /// Takes the three times in UTC, each to the nearest quarter of an hour.
    pub fn new(bounds: [Micros; 3]) -> Self {
        Self(bounds.map(|time| quarter_hours(time) as u32))
    }

    /// The three times in UTC, if they are known.
    pub fn bounds(self) -> Option<[Micros; 3]> {
        (self.0[0] != self.0[1]).then(|| self.times())
    }

    /// An unmetered month has no recorded start. Once it is moved, both starts hold the time of its last
    /// write before that. This returns that time and the month's end.
    pub(crate) fn open_at(self) -> Option<[Micros; 2]> {
        let [before, start, end] = self.times();
        (before == start && self != Self::default()).then_some([start, end])
    }

    fn times(self) -> [Micros; 3] {
        self.0.map(|time| Micros(u64::from(time) * QUARTER_HOUR.0))
    }
}

pub(crate) fn quarter_hours(time: Micros) -> u64 {
    (time + Micros(QUARTER_HOUR.0 / 2)).0 / QUARTER_HOUR.0
}
