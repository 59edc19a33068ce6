//! What this instance has decided lately, in bounded memory.
//!
//! Each policy's [`Tally`] is an `Observer` of the limiter. A request only adds to its thread's counter, and reads
//! no clock: a thread of the admin's closes the chart's points and ages the lists.
//!
//! The lists of callers come from a sample, whose rate halves after each 512 samples in a second and recovers when
//! traffic falls. Only for a sample is the key read from the request again and given a name. Each list is a
//! Space-Saving table for this minute, and one for the last.

mod tally;
mod top;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

pub(crate) use self::tally::{MAX_REFUSALS, POINTS, Tally};
pub(crate) use self::top::Ranked;
use crate::lock;
use crate::names::Names;

/// The seconds in a point of the chart.
pub(crate) const STEP: u64 = 5;
/// The lists of callers cover the current span of so many seconds, and the one before.
const GENERATION: u64 = 60;

pub(crate) struct Statistics {
    names: Arc<Names>,
    pub(crate) since: SystemTime,
    current: Mutex<Current>,
}

pub(crate) struct Current {
    /// By the policy's name in lower case, so that a tally outlasts reloads.
    tallies: HashMap<String, Arc<Tally>>,
    seconds: u64,
    /// When the last point was closed.
    pub(crate) end: SystemTime,
}

impl Statistics {
    /// The thread ends once the limiter and every admin have been dropped.
    pub(crate) fn start(names: Arc<Names>) -> io::Result<Arc<Self>> {
        let since = SystemTime::now();
        let current = Mutex::new(Current { tallies: HashMap::new(), seconds: 0, end: since });
        let statistics = Arc::new(Self { names, since, current });
        let weak = Arc::downgrade(&statistics);
        thread::Builder::new().name("tower-quota-admin".into()).spawn(move || keep_time(&weak))?;
        Ok(statistics)
    }

    pub(crate) fn tally(&self, policy: &str) -> Arc<Tally> {
        let new = || Arc::new(Tally::new(Arc::clone(&self.names)));
        Arc::clone(
            lock(&self.current).tallies.entry(policy.to_ascii_lowercase()).or_insert_with(new),
        )
    }

    /// No point is closed while `read` runs, so all policies' charts end together.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Current) -> T) -> T {
        read(&lock(&self.current))
    }
}

impl Current {
    pub(crate) fn tally(&self, policy: &str) -> Option<&Tally> {
        self.tallies.get(&policy.to_ascii_lowercase()).map(|tally| &**tally)
    }

    /// How far back the lists of callers go.
    pub(crate) fn listed_seconds(&self) -> u64 {
        self.seconds.min(GENERATION + self.seconds % GENERATION).max(1)
    }

    fn pass_a_second(&mut self) {
        self.seconds += 1;
        self.tallies.values().for_each(|tally| tally.sample_more());
        if self.seconds.is_multiple_of(STEP) {
            self.tallies.values().for_each(|tally| tally.close_point());
            self.end = SystemTime::now();
        }
        if self.seconds.is_multiple_of(GENERATION) {
            self.tallies.values().for_each(|tally| tally.begin_generation());
            // The limiter holds the tally of each policy in force.
            self.tallies.retain(|_, tally| Arc::strong_count(tally) > 1 || !tally.is_quiet());
        }
    }
}

fn keep_time(statistics: &Weak<Statistics>) {
    let mut next = Instant::now();
    loop {
        next += Duration::from_secs(1);
        thread::sleep(next.saturating_duration_since(Instant::now()));
        let Some(statistics) = statistics.upgrade() else { return };
        lock(&statistics.current).pass_a_second();
    }
}

#[cfg(test)]
mod tests {
    use tower_quota::{Limiter, Policies};

    use super::*;

    #[tokio::test]
    async fn a_caller_leaves_the_list_within_two_minutes_and_the_chart_after_fifteen() {
        let (names, since) = (Arc::new(Names::new(&[])), SystemTime::now());
        let current = Mutex::new(Current { tallies: HashMap::new(), seconds: 0, end: since });
        let statistics = Arc::new(Statistics { names, since, current });
        let policies: Policies = "[[policy]]\nname = 'p'\nlimit = '5/min'".parse().unwrap();
        let (limiter, observed) = (Limiter::new(policies), Arc::clone(&statistics));
        assert!(limiter.observe(move |policy| observed.tally(policy)));
        drop(limiter.check("p", "192.0.2.1").await.unwrap());

        let tally = statistics.tally("p");
        let pass = |seconds| (0..seconds).for_each(|_| lock(&statistics.current).pass_a_second());
        pass(119);
        assert_eq!(tally.spending().len(), 1);
        pass(1);
        assert!(tally.spending().is_empty());
        pass(780);
        assert_eq!(tally.points()[0].admitted, 1);
        pass(5);
        assert!(tally.is_quiet());
    }
}
