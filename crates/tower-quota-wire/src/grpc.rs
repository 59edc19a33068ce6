//! Refusals in gRPC's own terms, since a bare 429 reaches a gRPC client as `UNAVAILABLE`.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use crate::names::RETRY_SAFE;
use crate::problem::Problem;

pub(crate) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// The headers of a refusal, which a gRPC-Web client has to be able to read.
pub(crate) const HEADERS: [HeaderName; 4] = [STATUS, MESSAGE, PUSHBACK, RETRY_SAFE];

/// The flavour of gRPC that a request speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grpc(&'static str);

impl Grpc {
    /// The flavour of a request, if it is a call in gRPC or gRPC-Web. Every call is a POST.
    #[inline]
    pub fn of_request(method: &Method, headers: &HeaderMap) -> Option<Self> {
        if method == Method::POST { Self::of(headers) } else { None }
    }

    /// The flavour that `Content-Type` names.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let content_type = headers.get(CONTENT_TYPE)?.as_bytes();
        let base = content_type.split(|byte| b"+; ".contains(byte)).next()?;
        ["application/grpc", "application/grpc-web", "application/grpc-web-text"]
            .into_iter()
            .find(|known| base.eq_ignore_ascii_case(known.as_bytes()))
            .map(Self)
    }

    /// Whether its bodies are in base64.
    pub(crate) fn is_text(self) -> bool {
        self.0.ends_with("-text")
    }

    /// Whether a response comes from a gRPC method that exists. An error proves nothing, since an
    /// interceptor refuses made-up methods too.
    pub fn is_success(status: StatusCode, headers: &HeaderMap) -> bool {
        Self::of(headers).is_some() && effective_status(status, headers) == 200
    }

    /// Adds the headers of a trailers-only refusal, to be sent with status 200 and no body.
    pub fn write(self, headers: &mut HeaderMap, problem: &Problem<'_>) {
        let code: u16 = match problem.status {
            429 => 8,
            400 | 411 => 3,
            403 => 7,
            503 => 14,
            _ => 13,
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(self.0));
        headers.insert(STATUS, code.into());
        // Reasons and names hold nothing that needs percent-encoding.
        if let Ok(message) = format!("{} (policy {})", problem.reason, problem.policy).try_into() {
            headers.insert(MESSAGE, message);
        }
        // A negative pushback tells the client not to retry.
        let millis = |seconds: u64| i32::try_from(seconds.saturating_mul(1000)).unwrap_or(i32::MAX);
        headers.insert(PUSHBACK, problem.retry_after.map_or(-1, millis).into());
        if problem.retry_safe {
            headers.insert(RETRY_SAFE, HeaderValue::from_static("true"));
        }
    }
}

/// A response's status, or for a trailers-only gRPC error, which is always sent as 200, the HTTP
/// status that means the same.
pub fn effective_status(status: StatusCode, headers: &HeaderMap) -> u16 {
    headers.get(STATUS).map_or(status.as_u16(), |code| http_status(code.as_bytes(), status))
}

/// The HTTP status that means the same as a `grpc-status`.
pub(crate) fn http_status(code: &[u8], success: StatusCode) -> u16 {
    match str::from_utf8(code).ok().and_then(|code| code.trim().parse::<u8>().ok()) {
        None | Some(0) => success.as_u16(),
        Some(1) => 499,
        Some(3 | 9 | 11) => 400,
        Some(4) => 504,
        Some(5) => 404,
        Some(6 | 10) => 409,
        Some(7) => 403,
        Some(8) => 429,
        Some(12) => 501,
        Some(14) => 503,
        Some(16) => 401,
        Some(_) => 500,
    }
}

/// Plain gRPC.
impl Default for Grpc {
    fn default() -> Self {
        Self("application/grpc")
    }
}
