//! The names of the headers that tower-quota writes.

use http::HeaderName;

/// Where each policy stands, in drafts 7 and later.
pub const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
/// Each policy's limit.
pub const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
/// Draft 6's limit, remaining quota and reset, in that order.
pub const DRAFT_6: [HeaderName; 3] = [
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
];
/// The customary limit, remaining quota and reset, in that order.
pub const X_RATELIMIT: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];
/// A request header with the method that the client first sent. If the request has another, it
/// follows a redirect, so its refusal does not say that the first is safe to send again.
pub const FIRST_METHOD: HeaderName = HeaderName::from_static("ratelimit-first-method");
/// On a refusal: `Retry-After` in milliseconds, rounded up.
pub const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
/// On a refusal that no wait ends: `false`. The OpenAI and Anthropic SDKs obey it too.
pub const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

/// The exact wait under a spent policy, as in `"name";ms=52.632`, where whole seconds would lose quota.
pub const RATELIMIT_WAIT: HeaderName = HeaderName::from_static("ratelimit-wait");
/// On a gRPC refusal, which has no body: `true` stands for `retry_safe`.
pub const RETRY_SAFE: HeaderName = HeaderName::from_static("ratelimit-retry-safe");
