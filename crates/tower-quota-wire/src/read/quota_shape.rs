//! How a row says where the figures of a quota are.

use std::time::Duration;

use super::response::normal;

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// Where a response says what is left of one quota. Each setter adds a place, and the first that
/// has a value counts. Of the shapes that count from the same place, only the first in the table is read.
///
/// ```
/// use std::time::Duration;
/// use tower_quota_wire::QuotaShape;
///
/// // X-Acme-Used: 7,310
/// // X-Acme-Quota: 60,1000
/// let minute_and_hour = QuotaShape::used("x-acme-used")
///     .limit("x-acme-quota")
///     .windows([60, 3600].map(Duration::from_secs))
///     .on_the_clock();
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct QuotaShape {
    /// The place of what is left, or of what is used.
    pub(super) count: String,
    pub(super) counts_used: bool,
    pub(super) limit: Vec<String>,
    pub(super) known_limit: Option<u64>,
    /// Each place with what a bare number in it counts.
    pub(super) reset: Vec<(String, Duration)>,
    pub(super) window_length: Vec<(String, Duration)>,
    /// Headers that list limits with their windows.
    pub(super) window: Vec<String>,
    pub(super) known_windows: Vec<Duration>,
    pub(super) on_the_clock: bool,
    pub(super) name: Vec<String>,
    pub(super) known_name: Option<String>,
    pub(super) refill: Vec<String>,
    pub(super) cost: Vec<String>,
    pub(super) object: Vec<String>,
    pub(super) unit: Option<String>,
    pub(super) refills_in: Option<Duration>,
    pub(super) gradual: bool,
    pub(super) per_model: bool,
}

impl QuotaShape {
    /// `remaining` holds a count, `USED/LIMIT` or `NAME;COUNT`. A `*` in it gives the quota its name.
    pub fn new(remaining: &str) -> Self {
        Self { count: normal(remaining), ..Self::default() }
    }

    /// For an API that says what is used, not what is left. It needs a [`limit`](Self::limit) or a
    /// [`known_limit`](Self::known_limit).
    pub fn used(place: &str) -> Self {
        Self { counts_used: true, ..Self::new(place) }
    }

    /// The limit.
    pub fn limit(mut self, place: &str) -> Self {
        self.limit.push(normal(place));
        self
    }

    /// The limit where the response gives none.
    pub fn known_limit(self, limit: u64) -> Self {
        Self { known_limit: Some(limit), ..self }
    }

    /// The time until the reset, in any form that [`Vendor::wait`](super::Vendor::wait) takes.
    pub fn reset(mut self, place: &str) -> Self {
        self.reset.push((normal(place), SECOND));
        self
    }

    /// Like [`reset`](Self::reset), for a place in which a number counts milliseconds.
    pub fn reset_millis(mut self, place: &str) -> Self {
        self.reset.push((normal(place), MILLISECOND));
        self
    }

    /// The window's length, in seconds or as a span such as `15m`.
    pub fn window_seconds(mut self, place: &str) -> Self {
        self.window_length.push((normal(place), SECOND));
        self
    }

    /// The window's length, in a place where a number counts milliseconds.
    pub fn window_millis(mut self, place: &str) -> Self {
        self.window_length.push((normal(place), MILLISECOND));
        self
    }

    /// The windows where the response gives none. With several, each place holds a comma-separated
    /// value for each, in this order, and each is a quota whose name ends in its length, such as `15m`.
    pub fn windows(self, lengths: impl IntoIterator<Item = Duration>) -> Self {
        Self { known_windows: lengths.into_iter().collect(), ..self }
    }

    /// Windows start on the full minute, hour or day in UTC, which gives the reset where the response
    /// has none.
    pub fn on_the_clock(self) -> Self {
        Self { on_the_clock: true, ..self }
    }

    /// A header with limits and their windows, such as `10;w=1, 1000;w=3600`.
    pub fn window(mut self, header: &str) -> Self {
        self.window.push(normal(header));
        self
    }

    /// The quota's name.
    pub fn name(mut self, place: &str) -> Self {
        self.name.push(normal(place));
        self
    }

    /// The name where the response gives none, to tell apart two quotas of one unit.
    pub fn called(self, name: &str) -> Self {
        Self { known_name: Some(name.to_owned()), ..self }
    }

    /// A name that, where it is present, stands for one quota for each object in the path.
    pub fn name_per_object(mut self, place: &str) -> Self {
        self.object.push(normal(place));
        self.name(place)
    }

    /// What the request cost, or would have.
    pub fn cost(mut self, place: &str) -> Self {
        self.cost.push(normal(place));
        self
    }

    /// What is counted, which is then the quota's name too; `requests` by default.
    pub fn unit(self, unit: &str) -> Self {
        Self { unit: Some(unit.to_owned()), ..self }
    }

    /// The quota comes back steadily, and the reset is the time until it is full.
    pub fn gradual(self) -> Self {
        Self { gradual: true, ..self }
    }

    /// Like [`gradual`](Self::gradual), where this place says how many units come back each second.
    pub fn refill_per_second(mut self, place: &str) -> Self {
        self.refill.push(normal(place));
        self.gradual()
    }

    /// Like [`gradual`](Self::gradual), where an empty quota is always full again after `time`.
    pub fn refills_in(self, time: Duration) -> Self {
        Self { refills_in: Some(time), ..self.gradual() }
    }

    /// Each model that requests name has a quota of its own.
    pub fn per_model(self) -> Self {
        Self { per_model: true, ..self }
    }
}
