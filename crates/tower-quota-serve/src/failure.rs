//! A request that the service does not carry out, and its problem+json.

use std::fmt::Display;

use http::header::{ALLOW, CONNECTION};
use http::{HeaderValue, StatusCode};
use serde_json::json;
use tower_quota_wire::PROBLEM_JSON;

use crate::{Response, content};

/// A message can quote the caller's text, which can be long.
const MAX_DETAIL_CHARS: usize = 400;

pub(crate) struct Failure(Box<Details>);

struct Details {
    status: StatusCode,
    detail: String,
    field: Option<String>,
    allowed: Option<&'static str>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self(Box::new(Details { status, detail: detail.into(), field: None, allowed: None }))
    }

    /// A 400 for a field of the body, or for a header.
    #[cold]
    pub(crate) fn field(name: impl Display, fix: impl Display) -> Self {
        let name: String = name.to_string().chars().take(MAX_DETAIL_CHARS / 2).collect();
        let mut failure = Self::new(StatusCode::BAD_REQUEST, format!("`{name}`: {fix}"));
        failure.0.field = Some(name);
        failure
    }

    pub(crate) fn with_status(mut self, status: StatusCode) -> Self {
        self.0.status = status;
        self
    }

    pub(crate) fn wrong_method(allowed: &'static str) -> Self {
        let mut failure =
            Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes only {allowed}"));
        failure.0.allowed = Some(allowed);
        failure
    }

    pub(crate) fn into_response(self) -> Response {
        let Details { status, detail, field, allowed } = *self.0;
        let mut problem = json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "detail": detail.chars().take(MAX_DETAIL_CHARS).collect::<String>(),
        });
        if let Some(field) = field {
            problem["field"] = field.into();
        }
        let mut response = content(PROBLEM_JSON, problem.to_string());
        *response.status_mut() = status;
        response
            .headers_mut()
            .extend(allowed.map(|method| (ALLOW, HeaderValue::from_static(method))));
        // Connections are limited, so a caller who may not ask must not keep one.
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::MISDIRECTED_REQUEST) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}
