//! A request that the API does not carry out.

use http::StatusCode;
use tower_quota::LimiterError;

pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<LimiterError> for Failure {
    fn from(error: LimiterError) -> Self {
        let status = match error {
            LimiterError::UnknownPolicy(_) => StatusCode::NOT_FOUND,
            LimiterError::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error.to_string())
    }
}
