//! Who may ask, and from where.

use std::pin::Pin;

use http::StatusCode;
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use subtle::ConstantTimeEq;
use tower_quota::internal::is_fixed_host;

use crate::failure::Failure;

pub(crate) type Check =
    Box<dyn Fn(Parts) -> Pin<Box<dyn Future<Output = Option<Access>> + Send>> + Send + Sync>;

/// What the app's own [check](crate::Builder::check) allows a request.
#[derive(Clone, Debug)]
pub struct Access {
    pub(crate) name: String,
    pub(crate) may_write: bool,
}

impl Access {
    /// It may see everything and change nothing.
    pub fn read() -> Self {
        Self { name: String::new(), may_write: false }
    }

    /// It may also give and lift orders. The log of each change has `name`.
    pub fn write(name: impl Into<String>) -> Self {
        Self { name: name.into(), may_write: true }
    }
}

/// A token of 32 hex digits from the system's random source, for a process that prints its own link.
pub fn random_token() -> std::io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(format!("{:032x}", u128::from_be_bytes(bytes)))
}

#[derive(Default)]
pub(crate) struct Guard {
    pub(crate) tokens: Vec<(String, Access)>,
    pub(crate) check: Option<Check>,
    pub(crate) hosts: Vec<String>,
}

impl Guard {
    pub(crate) fn require_known_host(&self, request: &Parts) -> Result<(), Failure> {
        let is_known = |authority: Authority| {
            let host = authority.host();
            is_fixed_host(host) || self.hosts.iter().any(|known| known.eq_ignore_ascii_case(host))
        };
        if authority(request).is_some_and(is_known) {
            return Ok(());
        }
        Err(Failure::new(
            StatusCode::MISDIRECTED_REQUEST,
            "the admin does not answer to this host name; use its address, or allow the name with `Builder::host`",
        ))
    }

    pub(crate) async fn admit(&self, request: &Parts) -> Result<Access, Failure> {
        if is_from_another_origin(request) {
            return Err(Failure::new(StatusCode::FORBIDDEN, "the request is from another origin"));
        }
        let access = match (self.by_token(request), &self.check) {
            (None, Some(check)) => check(request.clone()).await,
            (access, _) => access,
        };
        let message = match self.tokens.is_empty() {
            true => "the app has not let this request in; sign in to it first",
            false => "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`",
        };
        access.ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, message))
    }

    fn by_token(&self, request: &Parts) -> Option<Access> {
        let (scheme, given) = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let is_given = |token: &str| bool::from(token.as_bytes().ct_eq(given.trim().as_bytes()));
        let (_, access) = self.tokens.iter().find(|(token, _)| is_given(token))?;
        scheme.eq_ignore_ascii_case("bearer").then(|| access.clone())
    }
}

fn authority(request: &Parts) -> Option<Authority> {
    let authority = match request.uri.authority() {
        Some(authority) => authority.clone(),
        None => request.headers.get(HOST)?.as_bytes().try_into().ok()?,
    };
    Some(authority).filter(|authority| !authority.as_str().contains('@'))
}

/// `Sec-Fetch-Site` stays true behind a proxy that rewrites `Host`, but browsers send it only over HTTPS and
/// to loopback. A program sends neither header.
fn is_from_another_origin(request: &Parts) -> bool {
    if let Some(site) = request.headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    let Some(origin) = request.headers.get(ORIGIN) else { return false };
    let origin = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    !origin.zip(authority(request)).is_some_and(|((_, origin), own)| own == origin)
}
