//! What a request's path and body show beyond its route.

use std::borrow::Cow;

use http::HeaderMap;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde::Deserialize;
use serde_json::Value;

use crate::body::REFUSAL_BYTES;

#[derive(Default)]
pub(crate) struct Content<'a> {
    /// The language model that it names.
    pub(crate) model: Option<Cow<'a, str>>,
    pub(crate) is_graphql: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Members {
    model: Value,
    query: Value,
}

impl<'a> Content<'a> {
    /// `body` is empty unless all of it is in memory.
    pub(crate) fn of(path: &'a str, headers: &HeaderMap, body: &'a [u8]) -> Self {
        // Serde would fill the members from a list too.
        let object = Some(body).filter(|body| body.trim_ascii_start().starts_with(b"{"));
        let Members { model, query } =
            object.and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
        let is_operation = |query: &str| {
            ["{", "query", "mutation", "fragment", "#"]
                .iter()
                .any(|start| query.trim_start().starts_with(start))
                && query.contains('{')
        };
        Self {
            model: model_in(path)
                .map(Cow::from)
                .or_else(|| Some(model.as_str()?.to_owned().into())),
            is_graphql: query.as_str().is_some_and(is_operation)
                || path.split('/').any(|segment| segment.split('.').next() == Some("graphql"))
                || media_type(headers).starts_with("application/graphql"),
        }
    }
}

/// As in Azure's `/deployments/NAME/chat/completions` and Google's `/models/NAME:generateContent`.
fn model_in(path: &str) -> Option<&str> {
    let before = |start, end| Some(path.split_once(start)?.1.split_once(end)?.0);
    before("/deployments/", '/').or_else(|| before("/models/", ':'))
}

/// Whether a response is JSON, and not known to be longer than what is read of a refusal.
pub(crate) fn is_small_json(response: &HeaderMap) -> bool {
    let length = response.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let media_type = media_type(response);
    (media_type.ends_with("/json") || media_type.ends_with("+json"))
        && length.is_none_or(|length: usize| length <= REFUSAL_BYTES)
}

fn media_type(headers: &HeaderMap) -> String {
    let value = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split([';', ',']).next().unwrap_or_default().trim().to_ascii_lowercase()
}
