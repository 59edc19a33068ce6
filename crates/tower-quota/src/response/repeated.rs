//! A flood gets the same refusal many times a second, so each thread keeps the parts of its last one.

use std::cell::RefCell;

use bytes::Bytes;
use http::HeaderValue;
use tower_quota_wire::Quota;

/// What a refusal with a ready-made form still has to write, but for its wait in milliseconds.
#[derive(Clone)]
pub(super) struct Parts {
    pub(super) retry_after: HeaderValue,
    pub(super) standings: HeaderValue,
    pub(super) body: Bytes,
}

/// With the standings, all that [`Parts`] depend on.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Occasion {
    /// That of the ready-made form.
    pub(super) serial: u64,
    pub(super) seconds: u64,
    pub(super) is_retry_safe: bool,
}

#[derive(Default)]
struct Last {
    occasion: Occasion,
    standings: Vec<[u64; 3]>,
    parts: Option<Parts>,
}

thread_local! {
    static LAST: RefCell<Last> = RefCell::default();
}

/// Keeping parts costs allocations, so they are kept only once they have been needed twice in a row.
#[inline]
pub(super) fn reuse<'a>(
    occasion: Occasion,
    quotas: &mut [Quota<'a>],
    make: impl FnOnce(&mut [Quota<'a>]) -> Option<Parts>,
) -> Option<Parts> {
    let reused = LAST.try_with(|last| {
        let last = &mut *last.borrow_mut();
        let standings = || quotas.iter().map(|quota| [quota.remaining, quota.reset, quota.cost]);
        if last.occasion != occasion || !standings().eq(last.standings.iter().copied()) {
            (last.occasion, last.parts) = (occasion, None);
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
