//! Why a policy charges a request nothing.

use std::fmt;

use crate::config::Allowance;
use crate::policies::ActivePolicy;
use crate::syntax::word::quote;

/// Why a policy does not apply to a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Skip {
    /// Only [`Limiter::check`](crate::Limiter::check) spends it.
    Manual,
    /// None of its `paths` matches.
    Path,
    /// The method is not among its `methods`.
    Method,
    /// Its `when` does not hold. In the first alternative, the condition at this index does not.
    Condition(usize),
    /// An exemption covers the request.
    Exempt,
    /// An identity of its key is absent, and it has `missing = "skip"`.
    Missing,
    /// The caller's plan or override is unlimited.
    Unlimited,
    /// Its mode is off.
    Off,
    /// The policy, or the caller's plan or override, is blocked. Unless it is a shadow policy, the request is refused.
    Blocked,
    /// It cannot be applied. Unless it is a shadow policy, the request is refused.
    Fault(Fault),
}

/// Why a policy cannot be applied to a request. `Display` says how to fix it, for the server's log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// This identity is absent, and the policy has `missing = "reject"`.
    IdentityMissing(String),
    /// This identity was sent twice with different values.
    IdentityAmbiguous(String),
    /// The server supplies no peer address.
    NoAddress,
    /// A private peer has named another client in a header, and `client_ip` says nothing of proxies.
    UnknownProxy,
    /// The key has `route`, but there is neither an axum router nor `paths`.
    NoRoute,
    /// The app has not set this `extension` identity.
    NoIdentity(String),
    /// The app gave a rate to a concurrency policy, or the reverse.
    WrongLimit,
    /// The app gave a lifetime limit to a policy that cannot keep one, for this reason.
    NoLifetime(String),
    /// A handler named a policy that does not exist.
    UnknownPolicy(NoSuchPolicy),
    /// A handler's caller does not fit the policy's key.
    WrongCaller,
    /// The app gave a billing day that no month has.
    WrongBillingDay(u8),
    /// A handler named one policy twice in one check.
    PolicyTwice,
    /// The policy needs a claim, and the client has sent so many bad signatures this second that its new token
    /// has not been verified.
    BadTokens,
    /// A policy has `count_bytes`, the request does not declare its length, and the layer cannot count a body of its type.
    UncountedBody,
    /// The same for [`Limiter::admit`](crate::Limiter::admit), which sees no body.
    NoLength,
}

/// Why a caller is refused whatever it has spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Forbidden {
    Banned,
    Blocked,
}

impl Fault {
    /// Why `policy` does not accept `allowance`.
    #[cold]
    pub(crate) fn of_limit(policy: &ActivePolicy, allowance: Allowance) -> Self {
        match allowance.limit().and_then(|limit| policy.obstacle_to(limit)) {
            Some(why) if !policy.is_concurrency() => Self::NoLifetime(why.to_owned()),
            _ => Self::WrongLimit,
        }
    }
}

impl From<Fault> for Skip {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::IdentityMissing(name) => write!(f, "The request has no {name}."),
            Self::IdentityAmbiguous(name) => write!(f, "The request has more than one {name}."),
            Self::BadTokens => f.write_str("Too many tokens with a bad signature have come from this address."),
            Self::NoAddress => f.write_str(
                "the policy needs the client's address; with axum, serve \
                 `app.into_make_service_with_connect_info::<SocketAddr>()`; with tonic, turn on the `tonic` \
                 feature; otherwise insert the peer's `SocketAddr` into the request's extensions, or set \
                 `client_ip.hops` behind a proxy that names the client",
            ),
            Self::UnknownProxy => f.write_str(
                "the policy needs the client's address, and a peer on a private network has sent a proxy's header, such \
                 as X-Forwarded-For, so all its clients would share one quota; under [client_ip], list the proxy in \
                 `trusted_proxies` or set `hops`, or write `trusted_proxies = []` (in code, `hops: Some(0)`) if there is no proxy",
            ),
            Self::NoRoute => f.write_str(
                "the key has `route`, but the layer is outside an axum router; add it with \
                 `Router::layer`, or give the policy `paths`",
            ),
            Self::NoIdentity(name) => write!(
                f,
                "no `Identity` extension has \"{name}\"; add the limiter before the authentication layer, so \
                 that it runs after it, or set `missing` on the policy if callers may be anonymous",
            ),
            Self::WrongLimit => f.write_str(
                "the caller's own limit is of the wrong kind; a concurrency policy takes `Limit::at_once`, \
                 an adaptive one none, and any other a rate",
            ),
            Self::NoLifetime(why) => write!(f, "the policy cannot keep a lifetime for this caller: {why}"),
            Self::UnknownPolicy(error) => error.fmt(f),
            Self::WrongBillingDay(day) => write!(f, "the billing day is {day}; give one from 1 to 31"),
            Self::UncountedBody => f.write_str(
                "the policy has `count_bytes`, and the layer cannot count a request's body of this type; put \
                 `CountBytesLayer` outside it",
            ),
            Self::NoLength => f.write_str("The request has to have a Content-Length."),
            Self::PolicyTwice => f.write_str("`check_all` takes each policy once; use two policies, or two checks"),
            Self::WrongCaller => f.write_str(
                "the caller does not fit the policy's key; give one value for each part but `global`, in \
                 order, and an address for `ip`; an `Identity` fits a manual key if it has one value besides `plan`",
            ),
        }
    }
}

/// No policy has this name. The message lists the names that exist.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no policy {}; the policies are {known}", quote(name))]
pub struct NoSuchPolicy {
    name: String,
    known: String,
}

impl NoSuchPolicy {
    pub(super) fn new<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.map(quote).collect();
        Self { name: name.to_owned(), known: known.join(", ") }
    }

    /// The name that was asked for.
    pub fn name(&self) -> &str {
        &self.name
    }
}
