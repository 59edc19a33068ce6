//! A decision as JSON. It is written piece by piece, since this is most of what the service does.

use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue};
use tower_quota::{Permit, Problem, Refusal};
use tower_quota_wire::PROBLEM_JSON;

use crate::permits::Permits;

/// An admission stays open among `permits`, if they are given. Otherwise it ends here, at the price that it was charged.
pub(crate) fn write(decided: Result<Permit, Refusal>, permits: Option<&Permits>) -> Vec<u8> {
    let permit = match decided {
        Ok(permit) => permit,
        Err(refusal) => {
            let problem = refusal.problem();
            let (status, body) = (problem.status, problem.to_json());
            return refused(status, refusal.into_http().into_parts().0.headers, &body);
        }
    };
    let mut json = Vec::with_capacity(256);
    json.extend_from_slice(br#"{"admitted":true,"headers":"#);
    write_headers(&mut json, &permit.headers());
    if let Some(permits) = permits {
        match permits.open(permit) {
            Ok(id) => {
                let seconds = permits.timeout.as_secs();
                json.extend_from_slice(
                    format!(r#","permit":"{id}","renew_within":{seconds}"#).as_bytes(),
                );
            }
            Err(detail) => return no_room(detail),
        }
    }
    json.push(b'}');
    json
}

fn refused(status: u16, mut headers: HeaderMap, body: &[u8]) -> Vec<u8> {
    // The limiter may have a hook that writes another kind of body.
    headers.insert(CONTENT_TYPE, PROBLEM_JSON);
    let mut json = Vec::with_capacity(768);
    json.extend_from_slice(
        format!(r#"{{"admitted":false,"status":{status},"headers":"#).as_bytes(),
    );
    write_headers(&mut json, &headers);
    for piece in [br#","body":"#, body, b"}"] {
        json.extend_from_slice(piece);
    }
    json
}

/// It is a refusal and no error, or an app that carries on without the service would let a flood through.
#[cold]
fn no_room(detail: &str) -> Vec<u8> {
    let problem = Problem {
        problem_type: "about:blank",
        title: "Service Unavailable",
        status: 503,
        detail,
        reason: "limiter-unavailable",
        policy: "*",
        retry_after: Some(1),
        retry_safe: true,
        ..Problem::default()
    };
    let headers = [(RETRY_AFTER, "1"), (CACHE_CONTROL, "no-store")];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    refused(problem.status, HeaderMap::from_iter(headers), &problem.to_json())
}

/// The limiter writes one line for each name.
pub(crate) fn write_headers(json: &mut Vec<u8>, headers: &HeaderMap) {
    json.push(b'{');
    for (index, (name, value)) in headers.iter().enumerate() {
        let opening: &[u8] = if index == 0 { b"\"" } else { b",\"" };
        for piece in [opening, name.as_str().as_bytes(), b"\":\""] {
            json.extend_from_slice(piece);
        }
        // Of all that JSON escapes, a header's value can hold only these.
        for &byte in value.to_str().unwrap_or_default().as_bytes() {
            match byte {
                b'"' | b'\\' => json.extend_from_slice(&[b'\\', byte]),
                b'\t' => json.extend_from_slice(b"\\t"),
                _ => json.push(byte),
            }
        }
        json.push(b'"');
    }
    json.push(b'}');
}
