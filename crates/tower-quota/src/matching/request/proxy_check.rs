//! Notices at run time that `[client_ip]` does not fit the proxies in front of the server.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use http::HeaderName;

/// A symptom is reported once it has outnumbered healthy requests by this much, so that a few
/// forged headers or health checks raise no alarm.
const STEADY: u32 = 20;
/// While all is well, one request in this many is searched for a header that nobody should send.
const SAMPLE: u32 = 16;
/// 2^32 over the golden ratio. Its multiples spread evenly, so no pattern that repeats in the traffic escapes the sample.
const GOLDEN_STEP: u32 = 0x9e37_79b9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Symptom {
    /// The header comes from a peer that is not trusted.
    PeerNotTrusted,
    /// The header is absent, or has no address where the client's should be.
    TooShort,
    /// The entry taken for the client is private and has others before it.
    StopsAtProxy,
}

#[derive(Debug, Default)]
pub(super) struct ProxyCheck {
    /// Requests with a symptom, less the healthy ones since.
    lead: AtomicU32,
    warned: [AtomicBool; 3],
}

impl ProxyCheck {
    /// Whether to look for a symptom that takes time to find. Once there is one, every request counts.
    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        thread_local!(static POSITION: Cell<u32> = const { Cell::new(0) });
        POSITION.replace(POSITION.get().wrapping_add(GOLDEN_STEP)) <= u32::MAX / SAMPLE
            || self.lead.load(Relaxed) > 0
    }

    #[inline]
    pub(super) fn note(&self, symptom: Option<Symptom>, header: &HeaderName) {
        match symptom {
            Some(symptom) if !self.warned[symptom as usize].load(Relaxed) => {
                self.count(symptom, header)
            }
            Some(_) => {}
            None => drop(self.lead.fetch_update(Relaxed, Relaxed, |lead| lead.checked_sub(1))),
        }
    }

    #[cold]
    fn count(&self, symptom: Symptom, header: &HeaderName) {
        let steady = self.lead.fetch_add(1, Relaxed) + 1 >= STEADY;
        if !steady || self.warned[symptom as usize].swap(true, Relaxed) {
            return;
        }
        self.lead.store(0, Relaxed);
        let message = match symptom {
            Symptom::PeerNotTrusted => {
                "most requests have the forwarded header, but it is ignored because their peer is not \
                 trusted; if that peer is your proxy or tunnel, all its clients share one quota until \
                 you add its address to `client_ip.trusted_proxies`"
            }
            Symptom::TooShort => {
                "in most requests the forwarded header is absent or too short; unless they are health \
                 checks, their clients share the proxy's quota and can pick an address by sending the \
                 header; correct `client_ip.header`, `client_ip.hops` or `client_ip.trusted_proxies`"
            }
            Symptom::StopsAtProxy => {
                "in most requests the forwarded header is read only as far as a private address, and \
                 the rest is ignored; if that is another proxy of yours, all its clients share one \
                 quota until you add it to `client_ip.trusted_proxies` or raise `client_ip.hops`"
            }
        };
        tracing::warn!(target: "tower_quota", %header, "{message}");
    }
}
