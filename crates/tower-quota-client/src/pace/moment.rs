use tower_quota_core::Micros;

/// When a request left or its answer came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment {
    /// Its place among all departures and arrivals, which orders them where the clock cannot.
    pub(super) event: u64,
    pub(super) time: Micros,
}
