//! `count_bytes`.

use std::fmt::Display;

use tower_quota_core::{Algorithm, parse_count};

use super::allowance::Allowance;
use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::Key;
use crate::syntax::bytes::as_count;

/// Whose bodies a policy counts the bytes of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CountBytes {
    /// The request's. One that does not declare its length is stopped at the limit.
    Request,
    /// The response's. One that has begun is never cut off.
    Response,
    /// The sum of the two.
    Both,
}

impl CountBytes {
    /// Whether the request's body counts.
    pub fn has_request(self) -> bool {
        self != Self::Response
    }

    /// Whether the response's body counts.
    pub fn has_response(self) -> bool {
        self != Self::Request
    }
}

impl Policy {
    /// Reads a limit, `unlimited` or `blocked` as the policy's `plans` would. Under `count_bytes` it takes `"100MB/day"`.
    pub fn read_allowance(&self, text: &str) -> Result<Allowance, String> {
        read_amount(text, self.count_bytes.is_some(), str::parse)
    }

    /// Reads a count in the policy's unit, such as `5k` or, under `count_bytes`, `1GiB`.
    pub fn read_count(&self, text: &str) -> Result<u64, String> {
        read_amount(text, self.count_bytes.is_some(), parse_count)
    }
}

pub(super) fn read_amount<T, E: Display>(
    text: &str,
    counts_bytes: bool,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T, String> {
    if counts_bytes {
        return parse(&as_count(text)?).map_err(|error| error.to_string());
    }
    parse(text).map_err(|error| match as_count(text).is_ok_and(|count| parse(&count).is_ok()) {
        true => format!("{error}; only a policy with `count_bytes` takes bytes"),
        false => error.to_string(),
    })
}

pub(super) fn check_bytes(policy: &Policy, place: &Place) -> Checked {
    let Some(counted) = policy.count_bytes else { return Ok(()) };
    place.forbid(
        &[
            ("unit", policy.unit.is_some()),
            ("cost", policy.cost.is_some()),
            ("costs", !policy.costs.is_empty()),
        ],
        "under `count_bytes` a request costs its bytes; drop this setting",
    )?;
    place.forbid(
        &[("count_statuses", counted.has_request() && !policy.count_statuses.is_empty())],
        "an upload is charged as it arrives, before there is a status; drop this setting, or count only the response",
    )?;
    let place = place.setting("count_bytes");
    place.require(
        policy.key != [Key::Manual],
        "a manual policy never sees a body; give it a `unit` and a `cost` instead, and pass the bytes to `Caller::cost`",
    )?;
    place.require(
        policy.effective_algorithm() != Algorithm::LeakyBucket,
        "a leaky bucket spaces requests, not bytes; use a token bucket",
    )
}
