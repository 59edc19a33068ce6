use std::fmt;

use http::HeaderName;

use crate::syntax::spelling::{extracted, host};
use crate::syntax::word;

/// The identity whose value selects from a policy's `plans`.
pub(crate) const PLAN: &str = "plan";

/// One part of a policy's key. Text converts to it as in a file: `Key::from("tenant")`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Key {
    /// The client's address, or its prefix for IPv6.
    Ip,
    /// The matched pattern, never the raw path.
    Route,
    /// The method, with `HEAD` counted as `GET`.
    Method,
    /// The same for every request.
    Global,
    /// Whatever a handler gives to [`Limiter::check`](crate::Limiter::check). The layer skips it.
    Manual,
    /// A name declared with [`Settings::identity`](crate::Settings::identity).
    Identity(String),
}

impl Key {
    pub(crate) const BUILT_IN: [Self; 5] =
        [Self::Ip, Self::Route, Self::Method, Self::Global, Self::Manual];

    /// Its name in a policy file and in a refusal's `scope`.
    pub fn name(&self) -> &str {
        match self {
            Self::Ip => "ip",
            Self::Route => "route",
            Self::Method => "method",
            Self::Global => "global",
            Self::Manual => "manual",
            Self::Identity(name) => name,
        }
    }
}

impl From<&str> for Key {
    fn from(name: &str) -> Self {
        let built_in = Self::BUILT_IN.into_iter().find(|key| word::same(key.name(), name));
        built_in.unwrap_or_else(|| Self::Identity(name.to_owned()))
    }
}

/// The one place where an identity's value is read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The [`Identity`](crate::Identity) set by the app.
    Extension,
    /// The token of `Authorization: Bearer`.
    Bearer,
    /// A request header.
    Header(HeaderName),
    /// A cookie.
    Cookie(String),
    /// A query parameter.
    Query(String),
    /// A parameter of the policy's own `paths`.
    Path(String),
    /// The host, in lower case and without its port.
    Host,
    /// A claim of the bearer token, if [`Settings::jwt`](crate::Settings::jwt) verifies it. A dot leads into an
    /// object, as in `org.id`.
    Jwt(String),
}

impl Source {
    /// Whether a caller can send any value that it likes.
    pub fn can_be_forged(&self) -> bool {
        !matches!(self, Self::Extension | Self::Jwt(_))
    }
}

/// Writes it as a policy file would.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Extension => f.write_str("extension"),
            Self::Bearer => f.write_str("bearer"),
            Self::Host => f.write_str("host"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Jwt(claim) => write!(f, "jwt:{claim}"),
            Self::Path(name) => write!(f, "path:{name}"),
        }
    }
}

/// The value that a request would give for an identity that a person wrote as `text`.
pub(crate) fn as_read(text: &str, source: Option<&Source>) -> Vec<u8> {
    match source {
        Some(Source::Host) => host(text.as_bytes()).into_owned(),
        Some(Source::Path(_) | Source::Query(_)) => extracted(text.into()).into_owned(),
        _ => text.into(),
    }
}

/// What happens when an identity of the key is absent or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// The client's address stands in for it.
    Ip,
    /// The policy does not apply.
    Skip,
    /// The request is refused with 400.
    Reject,
}
