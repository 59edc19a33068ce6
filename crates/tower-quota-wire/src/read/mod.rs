//! Reading what any API says about its limits. Whatever is malformed is left out.

mod ietf;
mod pushback;
mod quota_shape;
mod quotas;
mod refusal_shape;
mod reported;
mod response;
mod table;
mod values;
mod vendor;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

pub use self::pushback::{Pushback, Reach, Signal};
pub use self::quota_shape::QuotaShape;
pub use self::refusal_shape::RefusalShape;
pub use self::reported::Reported;
use self::response::Response;
pub use self::vendor::Vendor;
use self::vendor::WaitPlace;

/// More policies than this in one response are not read.
const MAX_QUOTAS: usize = 32;

static BUILT_IN: LazyLock<Reader> = LazyLock::new(|| Reader { vendors: table::vendors().into() });

/// Reads responses by a table of [`Vendor`]s. The default has the well-known APIs.
#[derive(Clone, Debug)]
pub struct Reader {
    vendors: Arc<[Vendor]>,
}

/// What one response says about its quotas, in whichever dialect it came.
///
/// ```
/// use std::time::{Duration, SystemTime};
///
/// let mut headers = http::HeaderMap::new();
/// headers.insert("ratelimit", r#""search";r=4;t=30"#.parse()?);
/// let fields = tower_quota_wire::Fields::read(&headers, SystemTime::now());
/// assert_eq!(fields.quotas[0].remaining, Some(4));
/// assert_eq!(fields.quotas[0].reset, Some(Duration::from_secs(30)));
/// # Ok::<(), http::header::InvalidHeaderValue>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fields {
    /// Each policy that the response reports on.
    pub quotas: Vec<Reported>,
    /// `Retry-After`, or whatever the API has in its place.
    pub retry_after: Option<Duration>,
    /// The response came from a cache, so its quotas are old and were not read.
    pub cached: bool,
}

impl Default for Reader {
    fn default() -> Self {
        BUILT_IN.clone()
    }
}

impl Reader {
    /// Adds a row, which comes before all that are there.
    #[must_use]
    pub fn with(self, vendor: Vendor) -> Self {
        Self { vendors: [vendor].into_iter().chain(self.vendors.iter().cloned()).collect() }
    }

    /// The rows, in the order in which they are tried.
    pub fn vendors(&self) -> &[Vendor] {
        &self.vendors
    }

    /// Whether a response may be a refusal, so that the start of its body is worth reading. For a
    /// 2xx status that is so only of an answer to a GraphQL request, which this cannot tell.
    pub fn may_refuse(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        let response = Response::new(headers, &[], SystemTime::UNIX_EPOCH);
        self.refusal_shapes().any(|shape| shape.fits_head(status, &response))
    }

    /// Reads a response, of whose body `body` is as much as has been read. Absolute times are measured
    /// against its `Date`, so that a wrong local clock does no harm, and against `received` only if it
    /// has none.
    pub fn read(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        received: SystemTime,
    ) -> (Fields, Option<Pushback>) {
        let response = Response::new(headers, body, received);
        let mut fields = self.fields(&response);
        let pushback = self.pushback(status, &response, &mut fields);
        // No cache stores a refusal, whatever `Age` a gateway has put on it.
        if pushback.is_none() {
            fields.drop_if_cached(&response);
        }
        (fields, pushback)
    }

    fn refusal_shapes(&self) -> impl Iterator<Item = &RefusalShape> {
        self.vendors.iter().flat_map(|vendor| &vendor.refusals)
    }

    fn wait_places(&self) -> impl Iterator<Item = &WaitPlace> {
        self.vendors.iter().flat_map(|vendor| &vendor.waits)
    }

    fn fields(&self, response: &Response<'_>) -> Fields {
        let mut quotas = ietf::read(response);
        if quotas.is_empty() {
            let shapes = self.vendors.iter().flat_map(|vendor| &vendor.quotas);
            quotas = quotas::read(shapes, response);
        }
        quotas.truncate(MAX_QUOTAS);
        let mut quotas = quotas::without_repeats(quotas);
        ietf::apply_exact_waits(response, &mut quotas);
        Fields { quotas, retry_after: self.wait(response), cached: false }
    }

    /// The longest wait in the headers, or else in the body. A wait in milliseconds is preferred to one in
    /// seconds that only rounds it up.
    fn wait(&self, response: &Response<'_>) -> Option<Duration> {
        let longest_in = |is_in_body: bool| {
            let places = self
                .wait_places()
                .filter(|place| !place.is_last_resort && place.is_in_body() == is_in_body);
            let waits: Vec<_> =
                places.filter_map(|place| Some((place.unit, place.read(response)?))).collect();
            let (second, longest) =
                (Duration::from_secs(1), waits.iter().map(|&(_, wait)| wait).max()?);
            let finer =
                waits.iter().find(|&&(unit, wait)| unit < second && wait + second > longest);
            Some(finer.map_or(longest, |&(_, wait)| wait))
        };
        longest_in(false)
            .filter(|wait| !wait.is_zero())
            .or_else(|| longest_in(true))
            .or_else(|| longest_in(false))
    }
}

impl Fields {
    /// Reads a response's headers with the default [`Reader`].
    pub fn read(headers: &HeaderMap, received: SystemTime) -> Self {
        BUILT_IN.read(StatusCode::OK, headers, &[], received).0
    }

    fn drop_if_cached(&mut self, response: &Response<'_>) {
        if response.values("age").filter_map(|age| values::count(&age)).any(|age| age > 0) {
            (self.cached, self.quotas) = (true, Vec::new());
        }
    }
}
