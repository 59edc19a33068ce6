//! Whether a response is a limiter's refusal, and of what kind.

use std::time::Duration;

use http::StatusCode;

use super::reported::{Reported, clip};
use super::response::Response;
use super::{Fields, Reader};
use crate::names::RETRY_SAFE;

/// A server's refusal of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pushback {
    /// What the server objects to.
    pub signal: Signal,
    /// Which other requests that concerns.
    pub reach: Reach,
    /// The least time to wait, if the server names one.
    pub wait: Option<Duration>,
    /// The policy that refused.
    pub policy: Option<String>,
    /// The server's word for why.
    pub reason: Option<String>,
    /// The names of what the quota is shared by.
    pub scope: Vec<String>,
    /// The server says that it did nothing, so that any method can be sent again.
    pub retry_safe: bool,
}

/// What a server objects to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Too much in too short a time.
    Rate,
    /// Too many requests at once.
    Concurrency,
    /// Something about this request alone, which may pass.
    Transient,
    /// Something that waiting does not fix, such as a bot challenge or spent credit.
    Final,
}

/// Which requests a refusal concerns, where its headers name no policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// All with the same credential.
    Account,
    /// Those that name the same model, or all if this one names none.
    Model,
    /// Those with the same method and path, whatever ids the path holds.
    Endpoint,
    /// Those to the same object.
    Object,
}

impl Reader {
    pub(super) fn pushback(
        &self,
        status: StatusCode,
        response: &Response<'_>,
        fields: &mut Fields,
    ) -> Option<Pushback> {
        let shape = self.refusal_shapes().find(|shape| {
            (!shape.needs_wait || fields.retry_after.is_some()) && shape.fits(status, response)
        })?;
        if fields.retry_after.is_none_or(|wait| wait.is_zero()) {
            let places = self.wait_places().filter(|place| place.is_last_resort);
            fields.retry_after =
                places.filter_map(|place| place.read(response)).max().or(fields.retry_after);
        }
        let word = |places: &[&str]| {
            response.first(places).filter(|word| !word.is_empty()).map(|word| clip(&word))
        };
        // A number, such as a repeated status, is no reason.
        let places = self.vendors.iter().flat_map(|vendor| &vendor.reasons);
        let mut reasons = places.filter_map(|place| word(&[place]));
        let reason = shape
            .reason
            .clone()
            .or_else(|| reasons.find(|reason| reason.contains(char::is_alphabetic)));
        let is_about_slots = match &fields.quotas[..] {
            [] => reason.as_ref().is_some_and(|reason| reason.contains("concurrency")),
            quotas => quotas.iter().all(Reported::is_concurrency),
        };
        let spent = || fields.quotas.iter().filter(|quota| quota.is_spent());
        Some(Pushback {
            signal: match shape.signal {
                Signal::Rate if is_about_slots && !status.is_server_error() => Signal::Concurrency,
                signal => signal,
            },
            reach: match shape.reach {
                Reach::Account if fields.quotas.iter().any(|quota| quota.per_model) => Reach::Model,
                reach => reach,
            },
            wait: fields
                .retry_after
                .or_else(|| spent().filter_map(Reported::wait).max())
                .or(shape.usual_wait),
            policy: word(&["/policy", "/violated-policies/0"])
                .or_else(|| Some(spent().next()?.name.clone()).filter(|name| !name.is_empty())),
            reason,
            scope: response.values("/scope/*").take(8).map(|word| clip(&word)).collect(),
            retry_safe: shape.nothing_ran
                || response.says("retry_safe")
                || word(&[RETRY_SAFE.as_str()]).is_some_and(|safe| safe == "true"),
        })
    }
}
