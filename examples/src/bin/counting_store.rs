//! A store of your own: this one wraps the memory store and counts its decisions.
//!
//!     cargo run -p examples --bin counting_store
//!     cargo test -p examples --bin counting_store     # the conformance suite

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::{Router, routing::get};
use tower_quota::store::{
    Adjust, Charge, Counters, End, KeyHash, KeyPart, Outcome, Receipt, Records, Reply, Rule,
};
use tower_quota::{Limiter, MemoryStore, RateLimitLayer, Store};

/// Wraps a store, and also the counters that the store opens.
#[derive(Debug)]
struct Counting<T> {
    inner: T,
    decisions: Arc<AtomicU64>,
}

impl<S: Store> Store for Counting<S> {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        Arc::new(Counting { inner: self.inner.open(rules), decisions: Arc::clone(&self.decisions) })
    }

    fn flush(&self) -> Reply<()> {
        self.inner.flush()
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        self.inner.records()
    }

    fn is_remote(&self) -> bool {
        self.inner.is_remote()
    }
}

impl Counters for Counting<Arc<dyn Counters>> {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.inner.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        self.decisions.fetch_add(1, Relaxed);
        self.inner.admit(charges)
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.inner.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.inner.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.inner.adjust(charge, change)
    }
}

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let decisions = Arc::new(AtomicU64::new(0));
    let store = Counting { inner: MemoryStore::new(), decisions: Arc::clone(&decisions) };
    let policies = "[[policy]]\nname = 'per-ip'\nlimit = '3/min'".parse()?;
    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .layer(RateLimitLayer::from(Limiter::builder(policies).store(store).build()))
        .route("/decisions", get(async move || decisions.load(Relaxed).to_string()));
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(examples::listen().await?, app).with_graceful_shutdown(examples::stop()).await?)
}

#[cfg(test)]
tower_quota_core::conformance_tests!(|clock| Counting {
    inner: MemoryStore::with_clock(Arc::new(clock)),
    decisions: Arc::default(),
});
