use std::borrow::Cow;

use smallvec::SmallVec;

/// A price in one or more units. In a request's extensions it is what the request costs; in a
/// response's, what it turned out to cost.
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
