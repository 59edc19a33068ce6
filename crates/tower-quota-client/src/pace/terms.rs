use tower_quota_core::Micros;

/// The policy's limit, as far as it is known.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Terms {
    pub(super) limit: Option<u64>,
    pub(super) window: Micros,
    pub(super) gradual: bool,
}

impl Terms {
    /// What comes back in `time` at the limit's steady rate.
    pub(super) fn refill(&self, time: Micros) -> u64 {
        let units = u128::from(self.limit.unwrap_or(0)) * u128::from(time.0)
            / u128::from(self.window.0.max(1));
        units.try_into().unwrap_or(u64::MAX)
    }

    pub(super) fn time_for(&self, units: u64) -> Micros {
        let time = u128::from(self.window.0) * u128::from(units)
            / u128::from(self.limit.unwrap_or(1).max(1));
        Micros(time.try_into().unwrap_or(u64::MAX))
    }
}
