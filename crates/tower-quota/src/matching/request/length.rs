//! The length of a request's body, for `count_bytes`.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Method, Request, Version};

use super::Head;
use crate::matching::skip::Fault;

/// What a request's body says of its length. Its `Content-Length` can say more.
#[derive(Clone, Copy)]
pub(crate) enum BodyLength {
    Exact(u64),
    /// It is unknown, and the layer will count the body.
    Counted,
    /// It is unknown, and the layer cannot wrap a body of this type.
    Uncounted,
    /// It is unknown, and the limiter never sees the body.
    Unseen,
}

/// A body is asked only if a policy counts it.
pub(crate) trait Measured {
    fn length(&self) -> BodyLength;
}

impl Measured for BodyLength {
    fn length(&self) -> BodyLength {
        *self
    }
}

impl BodyLength {
    /// For a request whose body cannot be asked.
    pub(super) fn by_head<B>(request: &Request<B>) -> &'static Self {
        let may_have_body = match request.version() {
            Version::HTTP_09 | Version::HTTP_10 | Version::HTTP_11 => false,
            _ => [Method::POST, Method::PUT, Method::PATCH].contains(request.method()),
        };
        match may_have_body || request.headers().contains_key(TRANSFER_ENCODING) {
            true => &Self::Unseen,
            false => &Self::Exact(0),
        }
    }
}

impl Head<'_> {
    /// The bytes to charge up front, and whether more can follow.
    pub(crate) fn body_bytes(&self) -> Result<(u64, bool), Fault> {
        let declared = self
            .headers
            .get(CONTENT_LENGTH)
            .filter(|_| !self.headers.contains_key(TRANSFER_ENCODING));
        let declared = declared.and_then(|length| length.to_str().ok()?.trim().parse::<u64>().ok());
        match (self.body.length(), declared) {
            (BodyLength::Exact(length), _) => Ok((length.max(declared.unwrap_or(0)), false)),
            // Its first byte, so that a caller who has nothing left is refused at once.
            (BodyLength::Counted, _) => Ok((declared.unwrap_or(1), true)),
            (_, Some(declared)) => Ok((declared, false)),
            (BodyLength::Uncounted, None) => Err(Fault::UncountedBody),
            (BodyLength::Unseen, None) => Err(Fault::NoLength),
        }
    }
}
