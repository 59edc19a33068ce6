//! Verifying bearer tokens, so that their claims can be identities. It attaches at one seam, before matching.

#[cfg(feature = "jwt")]
mod cache;
mod claims;
#[cfg(not(feature = "jwt"))]
mod disabled;
#[cfg(feature = "jwt")]
mod failures;
#[cfg(feature = "jwt")]
mod key_set;
#[cfg(feature = "jwt")]
mod keys;
#[cfg(feature = "jwt")]
mod origin;
#[cfg(feature = "jwt")]
mod provider;
#[cfg(feature = "jwt")]
mod verifier;

use std::sync::Arc;

use tower_quota_core::BoxFuture;

pub(crate) use self::claims::Claims;
#[cfg(not(feature = "jwt"))]
pub(crate) use self::disabled::{KeptKeys, Verifier, check_key_file};
#[cfg(feature = "jwt")]
pub(crate) use self::keys::{KeptKeys, check_key_file};
#[cfg(feature = "jwt")]
pub(crate) use self::verifier::Verifier;

/// What becomes of a token.
#[cfg_attr(not(feature = "jwt"), expect(dead_code))]
pub(crate) enum Checked {
    Valid(Arc<Claims>),
    Failed(TokenError),
    /// Its key is unknown, but the keys are being loaded until this completes.
    AwaitsKeys(BoxFuture<()>),
    /// Its sender has had too many bad signatures this second, so it has not been looked at.
    Unchecked,
}

/// Why a bearer token gives no identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// The policies have no `[jwt]`.
    #[error("the policies have no [jwt] to verify it by")]
    NoVerifier,
    /// It is no JWT, or is too long.
    #[error("it is not a signed JWT of at most 16 KiB")]
    Malformed,
    /// No key has its `kid`.
    #[error("no key has its `kid`, or the keys could not be loaded")]
    UnknownKey,
    /// Its `alg` is not that of its key.
    #[error("its `alg` is not that of its key; see `jwt.algorithm`")]
    Algorithm,
    /// Its key has not signed it.
    #[error("its signature is wrong")]
    Signature,
    /// Its `iss` is absent or another.
    #[error("its `iss` is not `jwt.issuer`")]
    Issuer,
    /// Its `aud` is absent or another.
    #[error("its `aud` does not include `jwt.audience`")]
    Audience,
    /// It has no `exp`.
    #[error("it has no `exp`")]
    NoExpiry,
    /// Its `exp` is over a minute ago.
    #[error("it has expired")]
    Expired,
    /// Its `nbf` is over a minute ahead.
    #[error("its `nbf` is still to come")]
    Early,
}
