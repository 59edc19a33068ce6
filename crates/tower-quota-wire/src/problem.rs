use http::HeaderValue;
use serde::Serialize;

/// The media type of a [`Problem`].
pub const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
/// IANA's problem type for a spent quota.
pub const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

/// IANA's problem type for a request that is shed.
pub const REDUCED_CAPACITY: &str =
    "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity";

/// The body of a refusal: an RFC 9457 problem. Nothing in it comes from the request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Problem<'a> {
    /// A URI for the kind of problem.
    #[serde(rename = "type")]
    pub problem_type: &'a str,
    /// A summary for people.
    pub title: &'a str,
    /// The response's status.
    pub status: u16,
    /// An explanation for people.
    pub detail: &'a str,
    /// A stable word for programs, such as `tenant-write-rate`.
    pub reason: &'a str,
    /// The policy with the longest wait.
    pub policy: &'a str,
    /// Every policy that refused.
    #[serde(rename = "violated-policies", skip_serializing_if = "Vec::is_empty")]
    pub violated_policies: Vec<&'a str>,
    /// The names of the parts of the policy's key: who shares this quota.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub scope: &'a [String],
    /// The same seconds as `Retry-After`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
    /// The handler never ran, so even a POST may be sent again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retry_safe: bool,
}

/// A problem's JSON up to the members that change from one refusal to the next.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct ProblemHead(Vec<u8>);

impl Problem<'_> {
    /// The body as JSON.
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::with_capacity(384);
        // Strings and numbers written to memory cannot fail.
        let _ = serde_json::to_writer(&mut json, self);
        json
    }

    /// Everything but `retry_after` and `retry_safe`, to make many bodies from.
    #[doc(hidden)]
    pub fn head(self) -> ProblemHead {
        let mut json = Self { retry_after: None, retry_safe: false, ..self }.to_json();
        json.pop();
        ProblemHead(json)
    }
}

impl ProblemHead {
    /// What [`Problem::to_json`] gives with these two members.
    #[inline]
    pub fn to_json(&self, retry_after: Option<u64>, retry_safe: bool) -> Vec<u8> {
        const NAME: &[u8] = b",\"retry_after\":";
        let mut digits = itoa::Buffer::new();
        let seconds = retry_after.map(|seconds| digits.format(seconds).as_bytes());
        let end: &[u8] = if retry_safe { b",\"retry_safe\":true}" } else { b"}" };
        // With no spare capacity, it becomes `Bytes` without another allocation.
        let length =
            self.0.len() + seconds.map_or(0, |seconds| NAME.len() + seconds.len()) + end.len();
        let mut json = Vec::with_capacity(length);
        json.extend_from_slice(&self.0);
        if let Some(seconds) = seconds {
            json.extend_from_slice(NAME);
            json.extend_from_slice(seconds);
        }
        json.extend_from_slice(end);
        json
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_made_from_its_head_is_the_same_as_one_made_whole() {
        for (retry_after, retry_safe) in
            [(None, false), (None, true), (Some(7), false), (Some(u64::MAX), true)]
        {
            let problem =
                Problem { detail: "a \"quote\" }", retry_after, retry_safe, ..Problem::default() };
            assert_eq!(problem.clone().head().to_json(retry_after, retry_safe), problem.to_json());
        }
    }
}
