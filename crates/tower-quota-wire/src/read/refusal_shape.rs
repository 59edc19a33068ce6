//! How a row says what a refusal looks like.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::pushback::{Reach, Signal};
use super::response::{Response, is_in_body, normal};

/// One kind of refusal: its statuses, conditions that all have to hold, and what it means. Values
/// are compared without regard to case.
#[derive(Clone, Debug)]
#[must_use]
pub struct RefusalShape {
    statuses: Vec<RangeInclusive<u16>>,
    conditions: Vec<(String, Test)>,
    pub(super) needs_wait: bool,
    pub(super) signal: Signal,
    pub(super) reach: Reach,
    pub(super) usual_wait: Option<Duration>,
    pub(super) reason: Option<String>,
    pub(super) nothing_ran: bool,
}

#[derive(Clone, Debug)]
enum Test {
    Is(String),
    OneOf(Vec<String>),
    Contains(String),
    Present,
    Absent,
}

impl RefusalShape {
    /// A response with one of `statuses` means `signal`. Under a 2xx status, the client reads only
    /// the body of a small JSON answer to a GraphQL request.
    pub fn new(statuses: impl IntoIterator<Item = u16>, signal: Signal) -> Self {
        Self {
            statuses: statuses.into_iter().map(|status| status..=status).collect(),
            ..Self::any_error(signal)
        }
    }

    /// The same for every status from 400 up.
    pub fn any_error(signal: Signal) -> Self {
        Self {
            statuses: vec![400..=u16::MAX],
            conditions: Vec::new(),
            needs_wait: false,
            signal,
            reach: Reach::Account,
            usual_wait: None,
            reason: None,
            nothing_ran: false,
        }
    }

    /// Only if `place` holds `value`.
    pub fn is(self, place: &str, value: &str) -> Self {
        self.when(place, Test::Is(value.to_owned()))
    }

    /// Only if `place` holds one of `codes`, alone or set off by `#`, `:` or `;`, as in
    /// `com.acme#SlowDown`.
    pub fn one_of(self, place: &str, codes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.when(place, Test::OneOf(codes.into_iter().map(Into::into).collect()))
    }

    /// Only if `text` is part of what `place` holds.
    pub fn contains(self, place: &str, text: &str) -> Self {
        self.when(place, Test::Contains(text.to_ascii_lowercase()))
    }

    /// Only if there is something in `place`.
    pub fn has(self, place: &str) -> Self {
        self.when(place, Test::Present)
    }

    /// Only if there is nothing in `place`.
    pub fn lacks(self, place: &str) -> Self {
        self.when(place, Test::Absent)
    }

    fn when(mut self, place: &str, test: Test) -> Self {
        self.conditions.push((normal(place), test));
        self
    }

    /// Only if the response names a wait.
    pub fn with_wait(self) -> Self {
        Self { needs_wait: true, ..self }
    }

    /// Which requests it concerns; all with the same credential by default.
    pub fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    /// The wait if the response names none; a growing backoff by default.
    pub fn usual_wait(self, wait: Duration) -> Self {
        Self { usual_wait: Some(wait), ..self }
    }

    /// The reason to report, in place of the response's own.
    pub fn called(self, reason: &str) -> Self {
        Self { reason: Some(reason.to_owned()), ..self }
    }

    /// The vendor documents that such a request has not run, so even a POST is sent again.
    pub fn nothing_ran(self) -> Self {
        Self { nothing_ran: true, ..self }
    }

    /// Whether the status and the headers fit.
    pub(super) fn fits_head(&self, status: http::StatusCode, response: &Response<'_>) -> bool {
        let mut in_head = self.conditions.iter().filter(|(place, _)| !is_in_body(place));
        self.statuses.iter().any(|range| range.contains(&status.as_u16()))
            && in_head.all(|(place, test)| test.holds(place, response))
    }

    pub(super) fn fits(&self, status: http::StatusCode, response: &Response<'_>) -> bool {
        self.fits_head(status, response)
            && self.conditions.iter().all(|(place, test)| test.holds(place, response))
    }
}

impl Test {
    fn holds(&self, place: &str, response: &Response<'_>) -> bool {
        let mut values = response.values(place);
        match self {
            Self::Is(wanted) => values.any(|value| value.eq_ignore_ascii_case(wanted)),
            Self::OneOf(codes) => values.any(|value| {
                let mut parts = value.split(['#', ':', ';']).chain([&*value]);
                parts.any(|part| codes.iter().any(|code| part.eq_ignore_ascii_case(code)))
            }),
            Self::Contains(text) => values.any(|value| value.to_ascii_lowercase().contains(text)),
            Self::Present => values.next().is_some(),
            Self::Absent => values.next().is_none(),
        }
    }
}
