//! A flood gets the same refusal many times a second, so each thread keeps the parts of its last one.

use std::cell::RefCell;

use bytes::Bytes;
use http::HeaderValue;
use tower_quota_wire::Quota;

/// What varies among the refusals of one template, apart from `Retry-After-Ms`, which hardly ever repeats.
#[derive(Clone)]
pub(super) struct Parts {
    pub(super) retry_after: HeaderValue,
    /// The value of `RateLimit`.
    pub(super) standings: HeaderValue,
    pub(super) body: Bytes,
}

/// All that [`Parts`] depend on, besides the quotas.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Inputs {
    /// The serial number of the [`ReadyRefusal`](super::ready::ReadyRefusal).
    pub(super) template: u64,
    /// The value of `Retry-After`.
    pub(super) seconds: u64,
    pub(super) is_retry_safe: bool,
}

#[derive(Default)]
struct Last {
    inputs: Inputs,
    /// The remaining units, the reset and the cost of each quota.
    standings: Vec<[u64; 3]>,
    parts: Option<Parts>,
}

thread_local! {
    static LAST: RefCell<Last> = RefCell::default();
}

/// The parts of this thread's last refusal if they are right for this one, or else those that `make` gives.
///
/// Keeping parts costs allocations, so they are kept only once they have been needed twice in a row.
#[inline]
pub(super) fn reuse<'a>(
    inputs: Inputs,
    quotas: &mut [Quota<'a>],
    make: impl FnOnce(&mut [Quota<'a>]) -> Option<Parts>,
) -> Option<Parts> {
    let reused = LAST.try_with(|last| {
        let last = &mut *last.borrow_mut();
        let standings = || quotas.iter().map(|quota| [quota.remaining, quota.reset, quota.cost]);
        if last.inputs != inputs || !standings().eq(last.standings.iter().copied()) {
            (last.inputs, last.parts) = (inputs, None);
            last.standings.clear();
            last.standings.extend(standings());
            return make(quotas);
        }
        if last.parts.is_none() {
            last.parts = make(quotas);
        }
        last.parts.clone()
    });
    reused.ok().flatten()
}
