//! What a caller can say about a request, through its extensions.

use std::fmt;
use std::sync::Arc;

/// Whose quota a request spends, in place of its credential. Use it when several keys share one
/// quota, or when an opaque credential rotates or travels somewhere else.
///
/// # Credentials
///
/// The credential is `Authorization`, together with `x-api-key`, `api-key`, `x-goog-api-key` or `x-auth-token`.
/// Those that speak for one subject share a pace and a budget:
///
/// | Credential | What tells two apart |
/// |---|---|
/// | A JWT with `sub` | `sub`, `iss`, and the claims named for an owner, such as a client, tenant, organisation, account or installation |
/// | A JWT without `sub` | Every claim but those about one token or request, such as `iat`, `exp`, `jti`, a nonce, a URL or a hash. An owner named inside such a claim, as in `session.user_id`, counts. With no `iss`, also the key's id |
/// | A signature: AWS's version 4, OAuth 1, Hawk, Digest and the like | The id of the key, token or user; for AWS also the region and service |
/// | Any other | All of it |
///
/// Nothing is verified, so if you pass on tokens from callers whom you do not trust, check them first. A retry
/// repeats the request as the pacer saw it: if a token or signature is good only once, add it in a middleware
/// after the pacer, and give a `Partition`.
///
/// A middleware cannot see reqwest's `default_headers`. If you put credentials there, and several such clients
/// share one pacer, name each:
///
/// ```
/// # #[cfg(feature = "reqwest")] {
/// use reqwest_middleware::{ClientBuilder, Extension};
/// use tower_quota_client::{Pacer, Partition};
///
/// # let (acme, pacer) = (reqwest::Client::new(), Pacer::default());
/// let client = ClientBuilder::new(acme).with_init(Extension(Partition::new("acme"))).with(pacer.clone()).build();
/// # }
/// ```
#[derive(Clone)]
pub struct Partition(pub(crate) Arc<str>);

impl Partition {
    /// Requests to one origin with the same name are paced together.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// Hides the name, which may be a credential.
impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Partition(..)")
    }
}

/// The job that a request belongs to, for [`Budget::job_share`](crate::Budget::job_share).
#[derive(Clone, Debug)]
pub struct Job(pub(crate) Arc<str>);

impl Job {
    /// Requests with the same name share one cap.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// Marks a request as safe to send again, whatever its method. Use it for a POST such as a GraphQL query, if a
/// second run would do no harm.
#[derive(Clone, Copy, Debug)]
pub struct RetrySafe;
