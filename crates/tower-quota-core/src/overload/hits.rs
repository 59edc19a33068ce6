//! Telling a route's cache hits from its misses. Hits never meet the queue, so only the misses may set the
//! route's baseline, or show whether it is on time.

use super::routes::ROUTES;

/// A hit is so many times quicker than a miss.
const GAP: f64 = 16.0;
/// After so many misses between hits, a baseline is known to have been learnt from hits.
const MISSES: u32 = 3;
/// A route has hits only if more than this share of its answers is so quick. Fewer can be so by chance.
const LEAST_SHARE: f64 = 0.2;
/// The share is of this many answers.
const MEMORY: u32 = 128;

#[derive(Debug)]
pub(super) struct Hits {
    routes: Box<[Route; ROUTES]>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Route {
    /// The sum of the hits' times since the last miss.
    hit_time: f64,
    /// The share of far quicker answers among the latest `samples`.
    share: f64,
    samples: u32,
    suspicion: Option<Suspicion>,
}

/// Evidence that a baseline was learnt from hits: some answers take far longer, and most of the route's time.
#[derive(Clone, Copy, Debug)]
struct Suspicion {
    /// The baseline before them.
    usual: f64,
    /// How many have followed a usual answer, and the sum of their times.
    misses: u32,
    time: f64,
    follows_usual: bool,
    /// The slow answers' time less that of the others. At zero, the suspicion is dropped.
    lead: f64,
}

impl Default for Hits {
    fn default() -> Self {
        Self { routes: Box::new([Route::default(); ROUTES]) }
    }
}

impl Hits {
    /// Takes in an answer, and returns whether it is a hit. A route with nothing but hits
    /// has become quicker, so these stop counting as hits.
    #[inline]
    pub(super) fn is_hit(&mut self, index: usize, time: f64, baseline: f64) -> bool {
        let (route, is_quick) = (&mut self.routes[index], GAP * time < baseline);
        route.hit_time = if is_quick { route.hit_time + time } else { 0.0 };
        route.samples = (route.samples + 1).min(MEMORY);
        route.share += (f64::from(u8::from(is_quick)) - route.share) / f64::from(route.samples);
        is_quick && route.share > LEAST_SHARE && route.hit_time < 4.0 * baseline
    }

    /// Hits end first, so a new route's baseline is often theirs. Takes in an answer that is not known to be
    /// a hit, and returns the time of a miss once the baseline has proved to be that of hits.
    #[inline]
    pub(super) fn find_misses(&mut self, index: usize, time: f64, baseline: f64) -> Option<f64> {
        let slot = &mut self.routes[index].suspicion;
        if slot.is_none() && time <= GAP * baseline {
            return None;
        }
        let new =
            Suspicion { usual: baseline, misses: 0, time: 0.0, follows_usual: true, lead: 0.0 };
        let suspicion = slot.get_or_insert(new);
        if time > GAP * suspicion.usual {
            suspicion.lead = (suspicion.lead + time).min(4.0 * time);
            if suspicion.follows_usual {
                (suspicion.misses, suspicion.time) = (suspicion.misses + 1, suspicion.time + time);
            }
        } else {
            suspicion.lead -= time;
        }
        suspicion.follows_usual = time < 2.0 * suspicion.usual;
        if suspicion.lead <= 0.0 {
            *slot = None;
        } else if suspicion.misses >= MISSES {
            let miss = suspicion.time / f64::from(MISSES);
            self.routes[index] = Route::default();
            return Some(miss);
        }
        None
    }
}
