//! A row of the reader's table: the shapes in which one API reports quotas, waits and refusals.

use std::time::Duration;

use super::quota_shape::QuotaShape;
use super::refusal_shape::RefusalShape;
use super::response::{Response, is_in_body, normal};
use super::values;

/// How one API speaks of its limits. A row goes by the shape of a response, never by its host or
/// its `Content-Type`, since gateways change both.
///
/// A *place* is a header's name, a JSON pointer into the body such as `/error/code`, or an XML element
/// such as `<Code>`. A `*` stands for any part of a header's name, or for every item of a list. The
/// empty place is the body as text.
///
/// ```
/// use tower_quota_wire::{QuotaShape, Reader, RefusalShape, Signal, Vendor};
///
/// let acme = Vendor::new("Acme", "https://docs.acme.example/limits")
///     .quota(QuotaShape::new("x-acme-left").limit("x-acme-quota").reset("x-acme-refill"))
///     .wait_millis("/fault/wait_ms")
///     .refusal(RefusalShape::new([400], Signal::Rate).is("/fault/code", "SLOW_DOWN").nothing_ran());
/// let reader = Reader::default().with(acme);
/// # assert_eq!(reader.vendors()[0].name(), "Acme");
/// ```
///
/// | The API sends | In its row |
/// |---|---|
/// | What is used, not what is left | [`QuotaShape::used`] |
/// | No limit | [`QuotaShape::known_limit`] |
/// | Milliseconds | [`QuotaShape::reset_millis`], [`QuotaShape::window_millis`], [`Vendor::wait_millis`] |
/// | A value for each of several windows, as in `314,27536` | [`QuotaShape::windows`] |
/// | No reset, since windows start on the full minute, hour or day | [`QuotaShape::on_the_clock`] |
/// | A code among other text, or in XML | [`RefusalShape::one_of`], or a place such as `<Code>` |
///
/// Your quota replaces a built-in one that counts from the same header. So for a Binance API with another
/// limit, add:
///
/// ```
/// # use std::time::Duration;
/// # use tower_quota_wire::QuotaShape;
/// let weight = QuotaShape::used("x-mbx-used-weight-1m")
///     .known_limit(2400)
///     .windows([Duration::from_secs(60)])
///     .on_the_clock()
///     .unit("weight");
/// ```
///
/// # What is built in
///
/// IETF drafts 6 to 12 and `X-RateLimit-*` are read from any API. A wait or a reset can be seconds, a span such
/// as `1m30s`, a Unix time or a date; absolute times are measured against the response's `Date`. Of a header
/// that is sent twice, the stricter value counts. Malformed values are ignored. So are the quotas in a response
/// from a cache, unless it is a refusal.
///
/// Each of these rows names the [source](Self::source) of its facts. They are tested against mocks, not the live
/// services.
///
/// | API | What its row adds |
/// |---|---|
/// | OpenAI, Anthropic | Quotas of requests and tokens for each model, and OpenAI's for a project; spent credit; a request that is too large; a wait in the message; 529 |
/// | AWS | Its throttling codes, in a header, JSON or XML, and mostly under a 400; `x-amz-retry-after` |
/// | Google | 403 with a rate-limit reason; `RetryInfo`; daily quotas |
/// | GitHub | 403; secondary limits; GraphQL errors under 200 |
/// | Shopify | The call limit; GraphQL's cost and `THROTTLED` |
/// | Stripe | Limits for an endpoint or an object; lock timeouts; `Stripe-Should-Retry` |
/// | Azure | `x-ms-ratelimit-*`, `x-ms-retry-after-ms` and `x-rate-limit-reset-tokens` |
/// | BigCommerce | Its headers, with times in milliseconds |
/// | Strava | What is used of each quarter of an hour and each day, overall and for reads |
/// | Binance | The weight used of each minute, out of the spot API's 6,000; 418 |
/// | Discord, Atlassian, X | Their headers, and limits for one object |
/// | Telegram, Matrix, Dropbox | A wait in the body |
/// | gRPC | Status 8 or 14 with a pushback, in a trailers-only response |
/// | Cloudflare | A bot challenge |
#[derive(Clone, Debug)]
#[must_use]
pub struct Vendor {
    name: String,
    source: String,
    pub(super) quotas: Vec<QuotaShape>,
    pub(super) waits: Vec<WaitPlace>,
    pub(super) reasons: Vec<String>,
    pub(super) refusals: Vec<RefusalShape>,
}

#[derive(Clone, Debug)]
pub(super) struct WaitPlace {
    place: String,
    /// What a bare number counts.
    pub(super) unit: Duration,
    /// The wait follows these words in a sentence.
    phrase: Option<String>,
    /// It makes no response a refusal, and counts only if a refusal names no other wait.
    pub(super) is_last_resort: bool,
}

impl Vendor {
    /// An empty row. `source` says where its facts can be checked.
    pub fn new(name: impl Into<String>, source: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            source: source.into(),
            quotas: Vec::new(),
            waits: Vec::new(),
            reasons: Vec::new(),
            refusals: Vec::new(),
        }
    }

    /// The API's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where the row's facts can be checked.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Adds a quota that responses report on.
    pub fn quota(mut self, shape: QuotaShape) -> Self {
        self.quotas.push(shape);
        self
    }

    /// Adds a place that holds a refusal's wait: seconds, a span such as `1m30s`, a Unix time or a date.
    pub fn wait(self, place: &str) -> Self {
        self.wait_place(WaitPlace::new(place))
    }

    /// Like [`wait`](Self::wait), for a place in which a number counts milliseconds.
    pub fn wait_millis(self, place: &str) -> Self {
        self.wait_place(WaitPlace { unit: Duration::from_millis(1), ..WaitPlace::new(place) })
    }

    /// Like [`wait`](Self::wait), for a place that other responses have too. It makes no response a refusal, and counts
    /// only if a refusal names no other wait.
    pub fn wait_as_last_resort(self, place: &str) -> Self {
        self.wait_place(WaitPlace { is_last_resort: true, ..WaitPlace::new(place) })
    }

    /// Like [`wait_as_last_resort`](Self::wait_as_last_resort), where a number counts milliseconds.
    pub fn wait_millis_as_last_resort(self, place: &str) -> Self {
        let unit = Duration::from_millis(1);
        self.wait_place(WaitPlace { unit, is_last_resort: true, ..WaitPlace::new(place) })
    }

    /// Like [`wait_as_last_resort`](Self::wait_as_last_resort), for a sentence in which a date or a span such as
    /// `20 seconds` follows `phrase`.
    pub fn wait_after(self, place: &str, phrase: &str) -> Self {
        let phrase = Some(phrase.to_ascii_lowercase());
        self.wait_place(WaitPlace { phrase, is_last_resort: true, ..WaitPlace::new(place) })
    }

    fn wait_place(mut self, place: WaitPlace) -> Self {
        self.waits.push(place);
        self
    }

    /// Adds a place that holds the server's word for a refusal.
    pub fn reason(mut self, place: &str) -> Self {
        self.reasons.push(normal(place));
        self
    }

    /// Adds a kind of refusal. The first in the table that a response fits decides.
    pub fn refusal(mut self, shape: RefusalShape) -> Self {
        self.refusals.push(shape);
        self
    }
}

impl WaitPlace {
    fn new(place: &str) -> Self {
        Self {
            place: normal(place),
            unit: Duration::from_secs(1),
            phrase: None,
            is_last_resort: false,
        }
    }

    pub(super) fn is_in_body(&self) -> bool {
        is_in_body(&self.place)
    }

    pub(super) fn read(&self, response: &Response<'_>) -> Option<Duration> {
        let wait = |text: &str| match &self.phrase {
            Some(phrase) => {
                let rest = &text[text.to_ascii_lowercase().find(phrase)? + phrase.len()..];
                let date = rest.split_whitespace().next().filter(|word| word.contains('-'));
                values::leading_span(rest)
                    .or_else(|| response.time(date?.trim_end_matches(['.', ',']), self.unit))
            }
            None => response.time(text, self.unit),
        };
        response.values(&self.place).filter_map(|text| wait(&text)).max()
    }
}
