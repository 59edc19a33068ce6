//! Who may ask. With a token, whoever has it; with none, any program on this machine, but no web page.

use std::net::SocketAddr;

use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, HeaderName, StatusCode};
use subtle::ConstantTimeEq;
use tower_quota::internal::is_fixed_host;

use crate::failure::Failure;

/// `Authorization` belongs to the request that a proxy asks about.
const TOKEN: HeaderName = HeaderName::from_static("tower-quota-token");

pub(crate) struct Guard {
    token: Option<String>,
    port: u16,
    /// The `Host` of nearly every request.
    address: String,
}

impl Guard {
    pub(crate) fn new(token: Option<String>, address: SocketAddr) -> Self {
        Self { token, port: address.port(), address: address.to_string() }
    }

    pub(crate) fn admit_app(&self, headers: &HeaderMap) -> Result<(), Failure> {
        self.admit(headers, |host, _| is_fixed_host(host))
    }

    /// A proxy may pass on its own caller's `Host`. A page that has pointed its name at this service has to
    /// name this port as well.
    pub(crate) fn admit_proxy(&self, headers: &HeaderMap) -> Result<(), Failure> {
        self.admit(headers, |host, port| port != self.port || is_fixed_host(host))
    }

    /// Not every scraper can send a header of our own.
    pub(crate) fn admit_scraper(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let bearer =
            headers.get(AUTHORIZATION).and_then(|line| line.as_bytes().strip_prefix(b"Bearer "));
        match (&self.token, bearer) {
            (Some(token), Some(given)) if token.as_bytes().ct_eq(given).into() => Ok(()),
            _ => self.admit_app(headers),
        }
    }

    fn admit(
        &self,
        headers: &HeaderMap,
        is_safe: impl Fn(&str, u16) -> bool,
    ) -> Result<(), Failure> {
        let Some(token) = &self.token else {
            let host = headers.get(HOST);
            if host.is_some_and(|host| *host == self.address) {
                return Ok(());
            }
            let host = host.and_then(|host| host.to_str().ok()).unwrap_or_default();
            let with_port =
                host.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let (host, port) = with_port.unwrap_or((host, 80));
            let detail = "with no token, `Host` has to be an IP address or localhost";
            return if is_safe(host, port) {
                Ok(())
            } else {
                Err(Failure::new(StatusCode::MISDIRECTED_REQUEST, detail))
            };
        };
        if headers.get(TOKEN).is_some_and(|given| token.as_bytes().ct_eq(given.as_bytes()).into()) {
            return Ok(());
        }
        Err(Failure::new(
            StatusCode::UNAUTHORIZED,
            "the token is missing or wrong; send it in `Tower-Quota-Token`",
        ))
    }
}
