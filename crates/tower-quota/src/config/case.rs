//! The entries of `costs` and `priorities`.

use http::Method;

use super::when::{Condition, When};

/// A value for the requests that meet all the conditions given: a price, or a priority.
///
/// ```
/// use tower_quota::{Case, Policy, Priority};
///
/// let policy = Policy::adaptive("overload").priorities([Case::new(Priority::Critical).paths(["/checkout"])]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
#[expect(missing_docs, reason = "each field is documented at its setter")]
pub struct Case<T> {
    pub paths: Vec<String>,
    pub methods: Vec<Method>,
    pub when: When,
    pub value: T,
}

impl<T> Case<T> {
    /// Gives `value` to the requests that match. It needs at least one condition.
    pub fn new(value: T) -> Self {
        Self { paths: Vec::new(), methods: Vec::new(), when: When::default(), value }
    }

    /// Patterns; all paths by default.
    pub fn paths(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { paths: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// All methods by default.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        Self { methods: methods.into_iter().collect(), ..self }
    }

    /// Adds a condition, as [`Policy::when`](crate::Policy::when()) does.
    pub fn when(self, identity: impl Into<String>, condition: Condition) -> Self {
        Self { when: self.when.and(identity, condition), ..self }
    }

    /// Begins another alternative, as [`Policy::or_when`](crate::Policy::or_when) does.
    pub fn or_when(self, identity: impl Into<String>, condition: Condition) -> Self {
        Self { when: self.when.or(identity, condition), ..self }
    }
}
