//! Orders in a store whose writes can be overtaken.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tower_quota::store::{Answer, Counters, MemoryRecords, Orders, Record, Records, Reply, Rule};
use tower_quota::{Caller, Limiter, ManualClock, MemoryStore, Store};
use tower_quota_tests::api::{one, policies};

#[derive(Clone, Debug)]
struct Slow {
    counters: MemoryStore,
    lists: Arc<MemoryRecords>,
    /// The next write waits for this.
    gate: Arc<Mutex<Option<oneshot::Receiver<()>>>>,
}

impl Store for Slow {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        self.counters.open(rules)
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        Some(Arc::new(self.clone()))
    }

    fn is_remote(&self) -> bool {
        false
    }
}

impl Records for Slow {
    fn put(&self, list: &str, record: Record) -> Reply<()> {
        let Some(gate) = self.gate.lock().unwrap().take() else {
            return self.lists.put(list, record);
        };
        let (lists, list) = (Arc::clone(&self.lists), list.to_owned());
        Answer::Pending(Box::pin(async move {
            gate.await.unwrap();
            lists.put(&list, record).await
        }))
    }

    fn read(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        self.lists.read(list, prefix)
    }

    fn orders(&self) -> Arc<Orders> {
        self.lists.orders()
    }
}

#[tokio::test]
async fn a_grant_stays_revoked_although_its_move_is_written_afterwards() {
    let clock = Arc::new(ManualClock::new());
    let store = Slow {
        counters: MemoryStore::with_clock(clock.clone()),
        lists: Arc::new(MemoryRecords::new(clock.clone())),
        gate: Arc::default(),
    };
    let builder = Limiter::builder(policies(&one("limit = '100/month'; key = 'manual'")));
    let limiter = builder.clock((*clock).clone()).store(store.clone()).build();
    limiter.grant("p", "acme", 50).await.unwrap();

    let (open, gate) = oneshot::channel();
    *store.gate.lock().unwrap() = Some(gate);
    let mut request =
        Box::pin(async { limiter.check("p", Caller::from("acme").billing_day(15)).await });
    assert!((&mut request).now_or_never().is_none());
    assert!(limiter.revoke_grants("p", "acme").await.unwrap());
    open.send(()).unwrap();
    request.await.unwrap();
    assert_eq!(limiter.orders().await.unwrap(), []);
}
