//! The client's address, for a handler.

use std::fmt;
use std::net::IpAddr;

use http::Request;

use super::Limiter;
use crate::matching::{Caller, Fault, Head};

/// The client's address as the policies see it: the peer's, or the one that a proxy in `client_ip` names.
///
/// With the `axum` feature it is an extractor, for a handler inside the layer. It converts to a [`Caller`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientAddress(pub IpAddr);

impl Limiter {
    /// The address that the policies would go by for `request`, or why there is none.
    pub fn client_address<B>(&self, request: &Request<B>) -> Result<ClientAddress, Fault> {
        self.compiled().matcher.client_address(&Head::of(request)).map(ClientAddress)
    }
}

impl From<ClientAddress> for Caller {
    fn from(ClientAddress(address): ClientAddress) -> Self {
        address.into()
    }
}

impl fmt::Display for ClientAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for ClientAddress {
    type Rejection = http::StatusCode;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, http::StatusCode> {
        let state = parts
            .extensions
            .get::<super::state::Announced>()
            .ok_or_else(|| no_layer("ClientAddress"))?;
        state.compiled.matcher.client_address(&Head::of_parts(parts)).map(Self).map_err(|fault| {
            tracing::error!(target: "tower_quota", "a handler takes a `ClientAddress`: {fault}");
            http::StatusCode::INTERNAL_SERVER_ERROR
        })
    }
}

#[cfg(feature = "axum")]
pub(super) fn no_layer(extractor: &str) -> http::StatusCode {
    tracing::error!(target: "tower_quota", "a handler takes a `{extractor}`, but no `RateLimitLayer` is around its route; add the layer after the route");
    http::StatusCode::INTERNAL_SERVER_ERROR
}
