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
    /// The client's address, or its prefix for IPv6. Where an IPv6 address has an IPv4 address inside it, that is the key:
    ///
    /// | Kind | Prefix |
    /// |---|---|
    /// | IPv4 on a dual-stack listener | `::ffff:0:0/96` |
    /// | NAT64 and stateless translation | `64:ff9b::/96`, `::ffff:0:0:0/96`, and any /96 in `64:ff9b:1::/48` |
    /// | 6to4 | `2002::/16` |
    /// | Teredo | `2001::/32` |
    ///
    /// For the last three kinds, a policy's `when` matches the embedded address, but `trusted_proxies` and
    /// exemptions never do. An embedded *private* address could be anyone's, so it does not match or share the
    /// quota of the real one.
    ///
    /// A NAT64 gateway with a prefix of its own looks like one IPv6 subscriber. If you run one, give it a standard
    /// prefix, or set `ipv6_prefix = 128`.
    Ip,
    /// The pattern that axum has matched, never the raw path. Behind a `{*rest}`, a `nest_service` or the fallback,
    /// it is the narrowest of the policy's own `paths` that matches, and all remaining paths are one route. Outside
    /// an axum router, a policy for plain HTTP needs `paths`. [`PublicPath`](crate::PublicPath) can state it.
    ///
    /// For gRPC it is the method. A caller could make up methods, so one gets its own quota only once a call to it
    /// has succeeded in this process, for up to 4,096 methods. Until then it shares one with the unknown methods. A
    /// method in `paths` has its own from the start.
    Route,
    /// The method, with `HEAD` counted as `GET`. Unusual methods share one value, unless the policy names them in
    /// `methods` or `overrides`.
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

/// The one place where an identity's value is read. With two, a caller could authenticate with one and vary the
/// other to get fresh quotas.
///
/// An empty value counts as absent. If a request has several different values, the app might go by any of them. So
/// a policy applies if its `when` holds for any. In a key or as the plan they get a 400, except from a cookie,
/// which a browser's user cannot choose: the request is then charged under each of up to eight values.
///
/// In a path or a query, the spellings of one integer, UUID or IPv6 address are one value: `7`, `007` and `+7`, or
/// a UUID in any case, with or without hyphens. Other text, such as `1.10` and `1.1`, is compared as it is. If
/// `007` and `7` differ in your app, or if it reads an id as a fraction, use [`Extension`](Self::Extension).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The [`Identity`](crate::Identity) set by the app.
    Extension,
    /// The token of `Authorization: Bearer`.
    Bearer,
    /// A request header.
    Header(HeaderName),
    /// A cookie, percent-decoded and without quotes.
    Cookie(String),
    /// A query parameter, percent-decoded.
    Query(String),
    /// A parameter of the policy's own `paths`, percent-decoded.
    Path(String),
    /// The host, in lower case and without its port or a trailing dot.
    Host,
    /// A claim of the bearer token, if [`Settings::jwt`](crate::Settings::jwt) verifies it. A dot leads into an
    /// object, as in `org.id`. A list gives several values.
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
