use std::borrow::Cow;

use smallvec::SmallVec;

/// A price in one or more units. In a request's extensions it is what the request costs; in a
/// response's, what it turned out to cost.
///
/// - On a request it takes the place of the policy's `cost` and `costs`. Set it in a layer outside the limiter. A
///   request that costs 0 is refused only while its caller is in debt.
/// - A final price above the estimate is spent even if it goes past the limit. A bucket then refuses the caller until
///   it has refilled that debt; a window or a log forgets it with the rest of its spending.
/// - A lower one is refunded to the window or the log entry that was charged. A bucket is not refunded the part that
///   has refilled meanwhile.
/// - Under `count_bytes`, a price in `content-bytes` takes the place of the request's length or of the final price.
///   The limit still keeps what has arrived of an upload with no length.
///
/// ```
/// let cost = tower_quota_core::Cost::new("tokens", 1200).with("rows", 40);
/// assert_eq!(cost.get("rows"), Some(40));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cost(SmallVec<[(Cow<'static, str>, u64); 2]>);

impl Cost {
    /// A price in one unit. Letter case in a unit makes no difference.
    pub fn new(unit: impl Into<Cow<'static, str>>, amount: u64) -> Self {
        Self::default().with(unit, amount)
    }

    /// Sets the price in `unit`, replacing any that it had.
    #[must_use]
    pub fn with(mut self, unit: impl Into<Cow<'static, str>>, amount: u64) -> Self {
        let unit = unit.into();
        self.0.retain(|(known, _)| !known.eq_ignore_ascii_case(&unit));
        self.0.push((unit, amount));
        self
    }

    /// The price in `unit`, if there is one.
    pub fn get(&self, unit: &str) -> Option<u64> {
        self.iter().find(|(known, _)| known.eq_ignore_ascii_case(unit)).map(|(_, amount)| amount)
    }

    /// Each unit with its price.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(unit, amount)| (&**unit, *amount))
    }
}
