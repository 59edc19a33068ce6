//! The Redis store against real servers. `scripts/test` runs these; plain `cargo test` does not.

mod billing;
mod connections;
mod dates;
mod differential;
mod edges;
mod failures;
mod fleet;
mod grants;
mod idle;
mod incidents;
mod invoices;
mod keys;
mod leases;
mod ledger;
mod ledger_failures;
mod long_periods;
mod managed;
mod mirror;
mod monitoring;
mod offences;
mod orders;
mod outages;
mod own_limits;
mod place;
mod plans;
mod processes;
mod queues;
mod restarts;
mod script;
mod selling;
mod servers;
mod settings;
mod spending;
mod streams;
mod stress;
mod telemetry;
mod transfers;
mod upgrade;

use std::sync::Arc;
use std::time::Duration;

use tower::{Layer, service_fn};
use tower_quota::{ManualClock, MemoryStore, RateLimitLayer, RedisConfig, RedisStore};
use tower_quota_core::conformance::Subject;
use tower_quota_core::{Counters, Rule, Store, Tiered};
use tower_quota_tests::api::{Call, Reply, handler, policies, send};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

/// Long enough that a busy test machine is never taken for an outage.
const PATIENT: &str = "timeout = '30s'";

/// A store that decides on `clock`.
fn simulated(server: &Redis, clock: ManualClock) -> RedisStore {
    let config =
        RedisConfig::url(&server.url()).unwrap().with_timeout(Duration::from_secs(30)).unwrap();
    tower_quota_redis::internal::simulated(config, Arc::new(clock))
}

/// Memory, and Redis as a limiter uses it.
fn both(server: &Redis) -> [Subject; 2] {
    [
        Subject::new(|clock| MemoryStore::with_clock(Arc::new(clock))),
        Subject::new(|clock| {
            Tiered::around(Arc::new(simulated(server, clock.clone())), Arc::new(clock))
        }),
    ]
}

/// A store with a server of its own.
#[derive(Debug)]
struct Standalone(RedisStore, #[expect(dead_code, reason = "it stops when dropped")] Redis);

impl Standalone {
    fn new(clock: ManualClock) -> Self {
        let server = Redis::start();
        Self(simulated(&server, clock), server)
    }
}

impl Store for Standalone {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        self.0.open(rules)
    }

    fn flush(&self) -> tower_quota_core::Reply<()> {
        self.0.flush()
    }

    fn records(&self) -> Option<Arc<dyn tower_quota_core::Records>> {
        self.0.records()
    }
}

mod conformance {
    tower_quota_core::conformance_tests!(super::Standalone::new, #[ignore = "needs Redis; run scripts/test"]);
}

mod conformance_with_memory_beside_it {
    use super::*;

    tower_quota_core::conformance_tests!(
        |clock: ManualClock| Tiered::around(Arc::new(Standalone::new(clock.clone())), Arc::new(clock)),
        #[ignore = "needs Redis; run scripts/test"]
    );
}

/// One process of a fleet.
#[derive(Clone)]
struct Instance(RateLimitLayer);

impl Instance {
    /// `store` holds the settings of `[store.redis]`, separated by `;`.
    fn new(store: &str, file: &str) -> Self {
        Self(RateLimitLayer::new(policies(&Self::file(store, file))))
    }

    fn file(store: &str, file: &str) -> String {
        format!(
            "identity = {{ tenant = 'extension', key = 'bearer' }}\n[store.redis]\n{}\n{file}",
            store.replace("; ", "\n")
        )
    }

    fn on(server: &Redis, file: &str) -> Self {
        Self::new(&format!("url = '{}'; {PATIENT}", server.url()), file)
    }

    async fn send(&self, call: &Call) -> Reply {
        send(&self.0.layer(service_fn(handler)), call).await
    }

    async fn admitted(&self, call: &Call, times: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..times {
            admitted += usize::from(self.send(call).await.status != 429);
        }
        admitted
    }

    /// Waits until Redis has all that this instance owes it.
    async fn catch_up(&self) {
        eventually("Redis has it all", async || self.0.limiter().flush().await.is_ok()).await;
    }

    async fn remaining(&self, policy: &str, caller: impl Into<tower_quota::Caller>) -> u64 {
        self.0.limiter().status(policy, caller).await.unwrap().unwrap().remaining
    }
}
